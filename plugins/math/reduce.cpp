// The Reduce ops, and SumLike, which undoes broadcasting.
#include <cmath>
#include <limits>

#include "plugins/math/reduction.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr TypeSet wide_numbers = floats | DType::int32 | DType::int64 | DType::uint32 | DType::uint64;

/// For each axis of the data, whether it is reduced.
PerAxis<bool> reduced_axes(const Signature& s) {
  const int rank = s.input(0).rank();
  const bool listed = s.input(1) && s.input(1).count() > 0;
  auto reduced = PerAxis<bool>::filled(rank, !listed && !s.attribute<bool>("noop_with_empty_axes"));
  if (listed) {
    for (const int64_t axis : s.value(1).ints()) reduced[normalize_axis(axis, rank)] = true;
  }
  return reduced;
}

void reduce_shape(Infer& c) {
  const bool keepdims = c.attribute<bool>("keepdims");
  if (!c.input(1) && !keepdims && !c.attribute<bool>("noop_with_empty_axes")) return c.set(0, {});
  const Dims dims = c.input(0).dims();
  if (keepdims) c.set(0, unknown_dims(dims.size()));
  if (c.input(1) && !c.has_value(1) && c.input(1).count() > 0) {
    const int64_t count = c.input(1).count();
    require(count <= dims.size(), count, " axes are listed, but the data has the shape ", dims);
    if (!keepdims) c.set(0, unknown_dims(dims.size() - count));
    return;
  }
  const PerAxis<bool> reduced = reduced_axes(c);
  Dims result;
  for (int axis = 0; axis < dims.size(); ++axis) {
    if (keepdims || !reduced[axis]) result.push_back(reduced[axis] ? 1 : dims[axis]);
  }
  c.set(0, result);
}

/// Reduces x over the node's axes.
Value reduce_alike(const Node& node, std::string_view op, Value x, bool keepdims) {
  return emit(op, {x, node.input(1)},
              {{"keepdims", keepdims}, {"noop_with_empty_axes", node.attribute<bool>("noop_with_empty_axes")}});
}

Value reduce_alike(const Node& node, std::string_view op, Value x) {
  return reduce_alike(node, op, x, node.attribute<bool>("keepdims"));
}

/// Makes a value of the result's shape broadcast against the data.
Value restore_axes(const Node& node, Value result) {
  const Value axes = node.input(1);
  const bool listed = axes && !(axes.has_shape() && axes.count() == 0);
  return listed && !node.attribute<bool>("keepdims") ? emit("Unsqueeze", {result, axes}) : result;
}

/// Defines both schemas: the axes are an attribute in the first, and an input from opset `since` on.
Op define_reduce(const Pack& pack, const char* name, int since, TypeSet types, const char* doc) {
  const auto start = [&](int opset) {
    return pack.op(name, opset)
        .doc(doc)
        .type("T", types)
        .input("data", "T")
        .output("reduced", "T")
        .attribute("keepdims", 1);
  };
  start(1).optional<Ints>("axes").expansion([name](Rule& r) {
    const Ints axes = r.attribute_or("axes", Ints());
    return reduce(name, r.input(0), axes, r.attribute<bool>("keepdims"));
  });
  return start(since).input("axes", DType::int64, param::optional).attribute("noop_with_empty_axes", 0);
}

Op with_kernel(const Op& op, Reducer reducer) {
  const bool is_extreme = reducer == Reducer::minimum || reducer == Reducer::maximum;
  const TypeSet types = is_extreme ? reducible_types | narrow_extreme_types : reducible_types;
  return op.traits(trait::widens_ints).shape(reduce_shape).kernel(types, [reducer](Prepare& p) {
    Shape kept = p.input(0).shape();
    const PerAxis<bool> reduced = reduced_axes(p);
    for (int axis = 0; axis < kept.size(); ++axis) kept[axis] = reduced[axis] ? 1 : kept[axis];
    return prepare_reduction(p, reducer, kept);
  });
}

/// The host would widen narrow integers too, but would then wrap the result of reducing nothing.
Values widen_extreme(Rule& r) {
  const DType dtype = r.input(0).dtype();
  if ((floats | reducible_types | narrow_extreme_types).contains(dtype)) return {};
  const bool is_signed = signed_ints.contains(dtype);
  const double highest = dtype == DType::boolean ? 1 : std::ldexp(1, bits_of(dtype) - (is_signed ? 1 : 0)) - 1;
  const Value wide = reduce_alike(r, r.op_type(), cast(r.input(0), DType::int64));
  return cast(emit("Clip", {wide, scalar(DType::int64, is_signed ? -highest - 1 : 0), scalar(DType::int64, highest)}),
              dtype);
}

void mean_gradient(Gradient& g) {
  const Value x = g.input(0);
  const auto count = [](Value of) { return cast(emit("Size", {of}), DType::float64); };
  const Value share = cast(count(g.output(0)) / count(x), working_type(x.dtype()));
  const Value scaled = cast(cast(g.output_grad(0), share.dtype()) * share, x.dtype());
  g.set(0, expand(restore_axes(g, scaled), shape_of(x)));
}

// Ties share the gradient.
void extreme_gradient(Gradient& g) {
  const Value chosen = cast(equal(g.input(0), restore_axes(g, g.output(0))), g.input(0).dtype());
  g.set(0, chosen * (restore_axes(g, g.output_grad(0)) / reduce_alike(g, "ReduceSum", chosen, true)));
}

// The product of the other elements. A lone zero among them stays a factor, for the sake of second derivatives.
void product_gradient(Gradient& g) {
  const Value x = g.input(0);
  const auto sum_of_others = [&](Value terms) { return reduce_alike(g, "ReduceSum", terms, true) - terms; };
  const Value is_zero = equal(x, scalar(x.dtype(), 0));
  const Value nonzero = where(is_zero, 1, x);
  const Value others = reduce_alike(g, "ReduceProd", nonzero, true) / nonzero;
  const Value other_zeros = sum_of_others(cast(is_zero, DType::float32));
  const Value with_zeros = where(other_zeros > 1, 0, others * sum_of_others(where(is_zero, x, 0)));
  g.set(0, restore_axes(g, g.output_grad(0)) * where(other_zeros > 0, with_zeros, others));
}

/// An expansion whose formula works in float32 or float64.
Replacement in_floats(Value (*formula)(const Node&, Value x)) {
  return [formula](Rule& r) {
    const DType dtype = r.input(0).dtype();
    return cast(formula(r, cast(r.input(0), working_type(dtype))), dtype);
  };
}

// The root is kept away from 0, where the gradient is then 0 and not NaN.
Value euclidean_norm(const Node& node, Value x) {
  const Value squares = reduce_alike(node, "ReduceSum", x * x);
  const Value vanishes = squares <= 0;
  return where(vanishes, 0, emit("Sqrt", {where(vanishes, 1, squares)}));
}

// Any finite shift gives the same result. One near the maximum prevents overflow, and rounding it stops its gradient.
Value log_sum_exp(const Node& node, Value x) {
  const Value peak = emit("Round", {reduce_alike(node, "ReduceMax", x)});
  const Value shift = where(emit("IsInf", {peak}), 0, peak);
  return shift + emit("Log", {reduce_alike(node, "ReduceSum", emit("Exp", {x - restore_axes(node, shift)}))});
}

void sum_like_shape(Infer& c) {
  const Dims like = c.input(1).dims();
  c.set(0, like);
  const Dims dims = c.input(0).dims();
  require(!differs(broadcast(dims, like), dims), "the shape ", dims, " cannot be summed down to ", like);
}

Run prepare_sum_like(Prepare& p) {
  const Shape like = p.input(1).shape();
  return prepare_reduction(p, Reducer::sum, Shape::filled(p.input(0).rank() - like.size(), 1).append(like));
}

// Reduces the axes on which the shapes differ, once `like` has been given leading ones.
Values expand_sum_like(Rule& r) {
  const Value shape = shape_of(r.input(0));
  const Value like = shape_of(r.input(1));
  const Value padded = concat({expand(ints({1}), shape_of(shape) - shape_of(like)), like});
  const Value axes = reshape(emit("NonZero", {shape - padded}), ints({-1}));
  return reshape(emit("ReduceSum", {r.input(0), axes}, {{"noop_with_empty_axes", 1}}), like);
}

}  // namespace

TENON_OPS(pack) {
  with_kernel(define_reduce(pack, "ReduceSum", 13, wide_numbers, "The sum over some axes."), Reducer::sum)
      .gradient([](Gradient& g) { g.set(0, expand(restore_axes(g, g.output_grad(0)), shape_of(g.input(0)))); });
  with_kernel(define_reduce(pack, "ReduceMean", 18, wide_numbers, "The mean over some axes."), Reducer::mean)
      .gradient(mean_gradient);
  with_kernel(define_reduce(pack, "ReduceProd", 18, wide_numbers, "The product over some axes."), Reducer::product)
      .gradient(product_gradient);

  const TypeSet ordered = numbers | DType::boolean;
  with_kernel(define_reduce(pack, "ReduceMin", 18, ordered, "The least element over some axes."), Reducer::minimum)
      .simplify(widen_extreme)
      .gradient(extreme_gradient);
  with_kernel(define_reduce(pack, "ReduceMax", 18, ordered, "The greatest element over some axes."), Reducer::maximum)
      .simplify(widen_extreme)
      .gradient(extreme_gradient);

  define_reduce(pack, "ReduceL1", 18, wide_numbers, "The sum of magnitudes over some axes.").expansion([](Rule& r) {
    return reduce_alike(r, "ReduceSum", emit("Abs", {r.input(0)}));
  });
  define_reduce(pack, "ReduceSumSquare", 18, wide_numbers, "The sum of squares over some axes.").expansion([](Rule& r) {
    return reduce_alike(r, "ReduceSum", r.input(0) * r.input(0));
  });
  define_reduce(pack, "ReduceL2", 18, wide_numbers, "The Euclidean norm over some axes.")
      .expansion(in_floats(euclidean_norm));
  define_reduce(pack, "ReduceLogSum", 18, wide_numbers, "The logarithm of the sum over some axes.")
      .expansion(
          in_floats([](const Node& node, Value x) { return emit("Log", {reduce_alike(node, "ReduceSum", x)}); }));
  define_reduce(pack, "ReduceLogSumExp", 18, wide_numbers, "The logarithm of the sum of exponentials over some axes.")
      .expansion(in_floats(log_sum_exp));

  pack.op("ai.tenon", "SumLike", 1)
      .doc("Sums x over the axes along which `like` broadcasts to it.")
      .role("sum_like")
      .traits(trait::widens_ints)
      .type("T", numbers)
      .input("x", "T")
      .input("like", any_type, param::shape_only)
      .output("y", "T")
      .simplify([](Rule& r) { return same_dims(r.input(0), r.input(1)) ? Values(r.input(0)) : Values(); })
      .shape(sum_like_shape)
      .gradient([](Gradient& g) {
        g.set(0, expand(g.output_grad(0), shape_of(g.input(0))));
        g.zero(1);
      })
      .expansion(expand_sum_like)
      .kernel(reducible_types, prepare_sum_like);
}

}  // namespace tenon
