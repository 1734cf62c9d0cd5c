// Reductions, and the ops that reduce each row on their way: softmax and layer normalization.
#include <bit>

#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// Enough to fill a large GPU. A reduction with fewer is split, which costs a second launch.
constexpr int64_t wanted_groups = 512;
/// What an item should have to do before another is added.
constexpr int64_t elements_per_item = 8;
/// Items whose reads a GPU joins into whole cache lines.
constexpr int64_t coalesced_items = 32;

Layout some_axes(const Shape& shape, const Strides& strides, const Shape& kept, bool reduced) {
  Shape sizes = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if ((kept[axis] != shape[axis]) != reduced) sizes[axis] = 1;
  }
  return make_layout(sizes, {strides});
}

int64_t power_of_two(int64_t least, int64_t most) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(least))), most);
}

/// The kernel of an op that reduces input 0 to `kept`, a shape of the same rank.
Run reduce_input(Prepare& p, int how, const Shape& kept, bool averages = false) {
  const Shape shape = p.input(0).shape();
  if (kept == shape) return view_input(p);
  return [reduction = Reduction(p, p.input(0).dtype(), how, shape, row_major(shape), kept, averages)](Call& call) {
    reduction(call, call.output(0), call.input(0));
  };
}

Run prepare_reduce(Prepare& p, int how, bool averages) {
  Shape kept = p.input(0).shape();
  const Ints axes = p.input(1) && p.input(1).count() > 0 ? p.value(1).ints() : Ints();
  for (const int64_t axis : axes) kept[axis] = 1;
  if (axes.empty() && !p.attribute<bool>("noop_with_empty_axes")) kept = Shape::filled(kept.size(), 1);
  return reduce_input(p, how, kept, averages);
}

Run prepare_sum_like(Prepare& p) {
  const Shape like = p.output(0).shape();
  return reduce_input(p, combine_add, Shape::filled(p.input(0).rank() - like.size(), 1).append(like));
}

Run prepare_extreme(Prepare& p, bool greatest) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  const bool last = p.attribute<bool>("select_last_index");
  return [=, kernel = Kernel(p, "find_extreme", p.input(0).dtype())](Call& call) {
    kernel.groups(lines.outer * lines.inner, {lines.size, lines.inner, greatest, last, call.input(0), call.output(0)});
  };
}

Run prepare_softmax(Prepare& p, bool logarithm) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  p.may_overwrite(0, 0);
  return [=, kernel = Kernel(p, "softmax", p.input(0).dtype())](Call& call) {
    kernel.groups(lines.outer * lines.inner, {lines.size, lines.inner, logarithm, call.input(0), call.output(0)});
  };
}

Run prepare_softmax_gradient(Prepare& p) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  const bool logarithm = p.attribute<bool>("logarithm");
  p.may_overwrite(0, 1);
  return [=, kernel = Kernel(p, "softmax_gradient")](Call& call) {
    kernel.groups(lines.outer * lines.inner,
                  {lines.size, lines.inner, logarithm, call.input(0), call.input(1), call.output(0)});
  };
}

struct RowNorm {
  explicit RowNorm(const Prepare& p)
      : lines(p.input(0).shape(), p.attribute<int64_t>("axis")),
        size(lines.size * lines.inner),
        centered(p.attribute<bool>("centered")),
        epsilon(p.attribute<double>("epsilon")) {}

  Lines lines;
  int64_t size;
  bool centered;
  double epsilon;
};

Run prepare_normalize(Prepare& p) {
  p.may_overwrite(0, 0);
  return [norm = RowNorm(p), kernel = Kernel(p, "normalize_rows")](Call& call) {
    kernel.groups(norm.lines.outer, {norm.size, norm.centered, norm.epsilon, call.input(0), call.input(1),
                                     call.input(2), call.output(0)});
  };
}

Run prepare_normalize_gradient(Prepare& p) {
  const RowNorm norm(p);
  const Workspace terms(p, DType::float32, p.output(1) ? p.input(0).count() : 0);
  const Reduction sum_rows(p, DType::float32, combine_add, {norm.lines.outer, norm.size}, {norm.size, 1},
                           {1, norm.size});
  return [=, kernel = Kernel(p, "normalize_rows_gradient")](Call& call) {
    kernel.groups(norm.lines.outer, {norm.size, norm.centered, norm.epsilon, call.input(0), call.input(1),
                                     call.input(2), call.output(0), terms(call)});
    if (call.output(1)) sum_rows(call, call.output(1), terms(call));
    if (call.output(2)) sum_rows(call, call.output(2), call.input(2));
  };
}

}  // namespace

Reduction::Pass::Pass(const Layout& kept_axes, const Layout& reduced_axes, bool may_split)
    : kept(kept_axes), reduced(reduced_axes), along(reduced.rank > 0 && reduced.stride[0][0] == 1) {
  const int64_t shares = ceil_div(reduced.count, elements_per_item);
  lanes = along ? power_of_two(std::max(shares, std::min<int64_t>(reduced.count, coalesced_items)), GROUP)
                : power_of_two(shares, GROUP / power_of_two(kept.count, coalesced_items));
  groups = ceil_div(kept.count, GROUP / lanes);
  parts = may_split && groups > 0 ? std::max<int64_t>(std::min(wanted_groups / groups, shares / lanes), 1) : 1;
}

Reduction::Reduction(const Prepare& p, DType dtype, int how, const Shape& shape, const Strides& strides,
                     const Shape& kept, bool averages)
    : how_(how),
      first_(some_axes(shape, strides, kept, false), some_axes(shape, strides, kept, true), true),
      second_(make_layout({first_.kept.count}, {{1}}), make_layout({first_.parts}, {{first_.kept.count}}), false),
      divisor_(averages ? first_.reduced.count : 1),
      partial_(p, dtype, first_.parts > 1 ? first_.parts * first_.kept.count : 0),
      kernel_(p, "reduce", dtype) {}

void Reduction::operator()(const Call& call, Array to, Array from) const {
  const auto run = [&](const Pass& pass, int64_t divisor, Array x, Array y) {
    kernel_.groups(pass.groups * pass.parts,
                   {pass.kept, pass.reduced, how_, pass.lanes, pass.along, pass.parts, divisor, x, y});
  };
  if (first_.parts == 1) return run(first_, divisor_, from, to);
  run(first_, 1, from, partial_(call));
  run(second_, divisor_, partial_(call), to);
}

TENON_OPS(pack) {
  const auto add_reduce = [&](const char* op, TypeSet types, int how, bool averages = false) {
    add_kernel(pack, op, types, [=](Prepare& p) { return prepare_reduce(p, how, averages); }, {1});
  };
  add_reduce("ReduceSum", computed_types, combine_add);
  add_reduce("ReduceMean", reals, combine_add, true);
  add_reduce("ReduceProd", computed_types, combine_multiply);
  add_reduce("ReduceMin", computed_types, combine_min);
  add_reduce("ReduceMax", computed_types, combine_max);
  add_kernel(pack, "ai.tenon.SumLike", computed_types, prepare_sum_like);
  add_kernel(pack, "ArgMax", computed_types, [](Prepare& p) { return prepare_extreme(p, true); });
  add_kernel(pack, "ArgMin", computed_types, [](Prepare& p) { return prepare_extreme(p, false); });

  add_kernel(pack, "Softmax", reals, [](Prepare& p) { return prepare_softmax(p, false); });
  add_kernel(pack, "LogSoftmax", reals, [](Prepare& p) { return prepare_softmax(p, true); });
  add_kernel(pack, "ai.tenon.SoftmaxGrad", DType::float32, prepare_softmax_gradient);
  add_kernel(pack, "ai.tenon.Normalize", DType::float32, prepare_normalize);
  add_kernel(pack, "ai.tenon.NormalizeGrad", DType::float32, prepare_normalize_gradient);
}

}  // namespace tenon::gpu
