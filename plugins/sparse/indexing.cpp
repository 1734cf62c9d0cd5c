// ONNX's gathers and scatters: by an index for each element, or by tuples of indices.
#include "plugins/common/strided_copy.hpp"
#include "plugins/sparse/scatter.hpp"

namespace tenon {
namespace {

int axis_of(const AttributeReader& node, int rank) { return normalize_axis(node.attribute<int64_t>("axis"), rank); }

void check_elements(const Infer& c, const Dims& list) {
  check_element_shapes(c.input(1).dims(), list, c.input(0).dims(), axis_of(c, c.input(0).rank()));
}

ElementPairs element_pairs(const Prepare& p, TypeView list) {
  return {p, p.input(1).shape(), list.shape(), p.input(0).shape(), axis_of(p, p.input(0).rank())};
}

/// The first column of constant indices whose columns are all equal, as a folded Expand leaves them; otherwise false.
Value repeated_column(Value indices) {
  const TensorView data = indices.constant();
  if (!data || data.rank() < 2 || data.size(-1) < 2) return {};
  const int64_t size = size_of(data.dtype());
  const int64_t row = data.size(-1) * size;
  for (const std::byte* at = data.raw(); at < data.raw() + data.bytes(); at += row) {
    if (std::memcmp(at, at + size, row - size) != 0) return {};
  }
  return slice(indices, -1, 0, 1);
}

/// The indices before they were expanded, at the same rank; false if they were not.
Value unexpanded(Value indices) {
  const Node expansion = indices.producer("Expand");
  if (!expansion) return repeated_column(indices);
  if (!indices.has_rank() || !expansion.input(0).has_rank()) return {};
  Value small = expansion.input(0);
  while (small.rank() < indices.rank()) small = unsqueeze(small, {0});
  return small;
}

Value smallest_form(Value indices) {
  const Value small = unexpanded(indices);
  return small ? small : indices;
}

void infer_gather_elements(Infer& c) {
  const Dims list = c.input(2) ? c.sizes(2) : c.input(1).dims();
  c.set(0, list);
  check_elements(c, list);
}

void gather_elements_gradient(Gradient& g) {
  const auto axis = g.attribute<int64_t>("axis");
  g.set(0, scatter_broadcast(zeros_like(g.input(0)), smallest_form(g.input(1)), g.output_grad(0), axis, Combine::add));
}

Run prepare_gather_elements(Prepare& p) {
  return [pairs = element_pairs(p, p.output(0))](Call& call) {
    gather_rows(pairs(call, call.input(1)), call.input(0), call.output(0));
  };
}

Values expand_gather_broadcast(Rule& r) {
  return emit("GatherElements", {r.input(0), expand(r.input(1), r.input(2))}, r.attributes());
}

void infer_scatter_broadcast(Infer& c) {
  like_input(c);
  check_elements(c, c.input(2).dims());
}

void infer_scatter_elements(Infer& c) {
  infer_scatter_broadcast(c);
  c.expect(2, "updates", c.input(1).dims());
}

void scatter_elements_gradient(Gradient& g) {
  const Value indices = smallest_form(g.input(1));
  const auto axis = g.attribute<int64_t>("axis");
  const auto gather = [&](Value table) { return gather_broadcast(table, indices, shape_of(g.input(2)), axis); };
  const auto scatter = [&](Value table, Value list, Combine combine) {
    return scatter_broadcast(table, indices, list, axis, combine);
  };
  scatter_gradient(g, {0, 2, true, gather, scatter});
}

/// The kernel of an op that scatters input 2 into input 0, where input 1 says.
template <class Pairs>
Run prepare_scatter(Prepare& p, Pairs pairs) {
  p.may_overwrite(0, 0);
  return [pairs, scatter = RowScatter(p, reduction_of(p), p.input(2), p.output(0))](Call& call) {
    const RowPairs rows = pairs(call, call.input(1));
    copy_tensor(call.output(0), call.input(0));
    scatter(call, rows, call.input(2), call.output(0));
  };
}

Values expand_scatter_broadcast(Rule& r) {
  return emit("ScatterElements", {r.input(0), expand(r.input(1), shape_of(r.input(2))), r.input(2)}, r.attributes());
}

Values gather_without_expanding(Rule& r) {
  const Value indices = unexpanded(r.input(1));
  if (!indices) return {};
  return gather_broadcast(r.input(0), indices, shape_of(r.input(1)), r.attribute<int64_t>("axis"));
}

Values scatter_without_expanding(Rule& r) {
  const Value indices = unexpanded(r.input(1));
  if (!indices) return {};
  // The updates must still match the expanded indices, which goes without saying if they gave them their shape.
  const Node expansion = r.input(1).producer("Expand");
  const Node shape = expansion ? expansion.input(1).producer("Shape") : Node();
  const bool matches =
      shape && shape.input(0) == r.input(2) && shape.attribute<int64_t>("start") == 0 && !shape.has_attribute("end");
  const Value updates = matches ? r.input(2) : reshape(r.input(2), shape_of(r.input(1)));
  return scatter_broadcast(r.input(0), indices, updates, r.attribute<int64_t>("axis"), reduction_of(r));
}

int batch_dims(const AttributeReader& node) { return node.attribute_or("batch_dims", 0); }

/// The shape of the slices that the tuples in input 1 name in input 0.
Dims sliced_by_tuples(const Infer& c) {
  const Dims data = c.input(0).dims();
  Dims dims = c.input(1).dims();
  const int batch = batch_dims(c);
  require(batch >= 0 && batch < dims.size() && batch < data.size(), "the data ", data, " and the indices ", dims,
          " must each have more than ", batch, " axes");
  const int64_t length = c.input(1).size(-1);
  require(length <= data.size() - batch, "tuples of ", length, " indices are too long for the shape ", data);
  dims.erase(-1);
  for (int axis = 0; axis < batch; ++axis) dims[axis] = same(dims[axis], data[axis], "the batch sizes");
  return dims.append(data.slice(batch + static_cast<int>(length)));
}

/// Pairs each tuple of indices with the slice that it names.
class TuplePairs {
 public:
  explicit TuplePairs(const Prepare& p) {
    const Shape data = p.input(0).shape();
    const Shape indices = p.input(1).shape();
    const int batch = batch_dims(p);
    const int last = batch + static_cast<int>(indices[-1]);
    sizes_ = data.slice(batch, last);
    per_sample_ = indices.product(batch, indices.size() - 1);
    pairs_ = {nullptr, indices.product(0, indices.size() - 1), data.product(0, last), data.product(last)};
    positions_ = p.scratch<int64_t>(pairs_.count);
  }

  RowPairs operator()(const Call& call, TensorView indices) const {
    constexpr int64_t thread_tuples = 8192;  // fewer are done faster than another thread starts
    int64_t* positions = positions_(call);
    parallel_for(pairs_.count, thread_tuples, [&](int64_t begin, int64_t end) {
      const int64_t* index = indices.data<int64_t>() + begin * sizes_.size();
      for (int64_t tuple = begin; tuple < end; ++tuple) {
        int64_t row = tuple < per_sample_ ? 0 : tuple / per_sample_;
        for (const int64_t size : sizes_) row = row * size + checked_index(*index++, size);
        positions[tuple] = row;
      }
    });
    RowPairs pairs = pairs_;
    pairs.positions = positions;
    return pairs;
  }

 private:
  Shape sizes_;
  int64_t per_sample_;
  RowPairs pairs_{};
  Scratch<int64_t> positions_;
};

Value scatter_nd(Value table, Value indices, Value list, Combine combine) {
  return emit("ScatterND", {table, indices, list}, {{"reduction", reduction_name(combine)}});
}

// ScatterND has no batch axes, so their coordinates join the tuples.
void gather_nd_gradient(Gradient& g) {
  const Value indices = g.input(1);
  Values columns;
  for (int axis = 0; axis < batch_dims(g); ++axis) {
    const Value coordinates = along_axis(iota(axis_size(indices, axis)), indices.rank() - 1 - axis);
    columns.push_back(expand(coordinates, concat({shape_of(indices, 0, -1), ints({1})})));
  }
  g.set(0, scatter_nd(zeros_like(g.input(0)), concat(columns.append(indices), -1), g.output_grad(0), Combine::add));
}

Run prepare_gather_nd(Prepare& p) {
  return
      [pairs = TuplePairs(p)](Call& call) { gather_rows(pairs(call, call.input(1)), call.input(0), call.output(0)); };
}

Values gather_by_single_index(Rule& r) {
  const Value indices = r.input(1);
  if (batch_dims(r) != 0 || !indices.has_rank() || !(indices.dim(-1) == 1)) return {};
  return gather(r.input(0), squeeze(indices, {-1}));
}

void infer_scatter_nd(Infer& c) {
  like_input(c);
  c.expect(2, "updates", sliced_by_tuples(c));
}

void scatter_nd_gradient(Gradient& g) {
  const Value indices = g.input(1);
  const auto gather = [&](Value table) { return emit("GatherND", {table, indices}); };
  const auto scatter = [&](Value table, Value list, Combine combine) {
    return scatter_nd(table, indices, list, combine);
  };
  scatter_gradient(g, {0, 2, true, gather, scatter});
}

Values widen_tuples(Rule& r) {
  Values inputs = r.inputs();
  if (inputs[1].dtype() == DType::int64) return {};
  inputs[1] = cast(inputs[1], DType::int64);
  return emit(r.op_type(), inputs, r.attributes());
}

/// The reduction "mean", in which the old element counts too. Integers round down.
Value scatter_mean(const Rule& r) {
  const DType dtype = r.input(0).dtype();
  require(numbers.contains(dtype), "the reduction 'mean' needs numbers, but the data is ", dtype);
  const DType narrow = floats.contains(dtype) ? DType::float32 : DType::int64;
  const DType wide = dtype == DType::float64 || dtype == DType::uint64 ? dtype : narrow;
  const Value data = cast(r.input(0), wide);
  const Value updates = cast(r.input(2), wide);
  const Attributes placement = r.attributes({"reduction"});
  const auto add = [&](Value table, Value list) {
    Attributes attributes = placement;
    attributes.emplace_back("reduction", "add");
    return emit(r.op_type(), {table, r.input(1), list}, attributes);
  };
  const Value counts = add(full_like(data, 1), full_like(updates, 1));
  if (floats.contains(dtype)) return cast(add(data, updates) / counts, dtype);

  // The terms' quotients and remainders are summed apart, so that no sum overflows.
  const Value divisors = emit(r.is("ScatterND") ? "GatherND" : "GatherElements", {counts, r.input(1)}, placement);
  const auto remainder = [](Value a, Value b) { return emit("Mod", {a, b}); };
  const auto quotient = [&](Value a, Value b) {
    const Value truncated = a / b;
    const Value rounded_up = emit("And", {0 > a, remainder(a, b) > 0});
    return truncated - cast(rounded_up, wide);
  };
  const Value remainders = add(remainder(data, counts), remainder(updates, divisors));
  return cast(add(quotient(data, counts), quotient(updates, divisors)) + remainders / counts, dtype);
}

Values simplify_scatter(Rule& r) {
  if (r.attribute<std::string_view>("reduction") == "mean") return scatter_mean(r);
  if (r.is("ScatterND") && r.input(1).dtype() != DType::int64) return widen_tuples(r);
  return widen_for_combining(r);
}

Op gathers(const Op& op) {
  return op.input("data", "T").input("indices", index_types).output("output", "T").type("T", any_or_string);
}

Op gathers_elements(const Op& op) {
  return gathers(op)
      .attribute("axis", 0)
      .shape(infer_gather_elements)
      .gradient(gather_elements_gradient)
      .kernel(any_or_string, prepare_gather_elements);
}

Op scatters(const Op& op) { return gathers(op).input("updates", "T"); }

Op with_reductions(const Op& op) {
  return op.choice("reduction", {"none", "add", "mul", "max", "min", "mean"}).simplify(simplify_scatter);
}

Op scatters_elements(const Op& op) {
  return scatters(op).attribute("axis", 0).gradient(scatter_elements_gradient).kernel(any_or_string, [](Prepare& p) {
    return prepare_scatter(p, element_pairs(p, p.input(2)));
  });
}

}  // namespace

TENON_OPS(pack) {
  gathers_elements(pack.op("GatherElements", 11)).doc("Takes one element for each index, along an axis.");
  gathers_elements(pack.op("ai.tenon", "GatherBroadcast", 1))
      .doc("GatherElements with indices that broadcast to the output's shape.")
      .input("shape", DType::int64)
      .expansion(expand_gather_broadcast)
      .example("[3, 19], [5, 1] in 0..2, [2]{5, 19}");

  gathers(pack.op("Scatter", 9))
      .doc("The earlier name of ScatterElements.")
      .input("updates", "T")
      .attribute("axis", 0)
      .expansion([](Rule& r) -> Values { return emit("ScatterElements", r.inputs(), r.attributes()); })
      .example("[3, 2], [2, 2]{0, 1, 2, 0}, [2, 2]");
  with_reductions(scatters_elements(pack.op("ScatterElements", 11)))
      .doc("Combines each update into the element that its index names along an axis.")
      .shape(infer_scatter_elements)
      .example("[3, 2], [2, 2]{0, 1, 2, 0}, [2, 2]")
      .example(R"([3, 19], [5, 19] in 0..2, [5, 19] <reduction = "add">)");
  scatters_elements(pack.op("ai.tenon", "ScatterBroadcast", 1))
      .doc("ScatterElements with indices that broadcast to the updates' shape.")
      .choice("reduction", {"none", "add", "mul", "max", "min"})
      .simplify(widen_for_combining)
      .shape(infer_scatter_broadcast)
      .expansion(expand_scatter_broadcast)
      .example(R"([3, 19], [5, 1] in 0..2, [5, 19] <reduction = "add">)");

  gathers(pack.op("GatherND", 11))
      .doc("Takes the slice that each tuple of indices names.")
      .attribute("batch_dims", 0)
      .simplify(widen_tuples)
      .shape([](Infer& c) { c.set(0, sliced_by_tuples(c)); })
      .gradient(gather_nd_gradient)
      .kernel(any_or_string, prepare_gather_nd)
      .example("[3, 4, 5], [6, 2] in 0..2")
      .example("[3, 4], [6, 1] in 0..2");

  with_reductions(scatters(pack.op("ScatterND", 11)))
      .doc("Combines each update into the slice that its tuple of indices names.")
      .shape(infer_scatter_nd)
      .gradient(scatter_nd_gradient)
      .kernel(any_or_string, [](Prepare& p) { return prepare_scatter(p, TuplePairs(p)); })
      .example("[3, 4, 5], [2, 2]{0, 1, 2, 3}, [2, 5]");

  for (const Stage stage : {Stage::recognize, Stage::simplify}) {
    pack.rewrite("gather without expanding the indices", "GatherElements", stage, gather_without_expanding);
    pack.rewrite("scatter without expanding the indices", "ScatterElements", stage, scatter_without_expanding);
    pack.rewrite("gather by tuples of one", "GatherND", stage, gather_by_single_index);
  }
}

}  // namespace tenon
