// Graphcore's reductions by index, and its grouped gather.
#include "plugins/common/strided_copy.hpp"
#include "plugins/sparse/scatter.hpp"
#include "plugins/sparse/unchecked.hpp"

namespace tenon {
namespace {

/// The node's axis, which with groups cannot be theirs.
int grouped_axis(const AttributeReader& node, int rank) {
  const auto groups = node.attribute<int64_t>("group_size");
  const int axis = normalize_axis(node.attribute<int64_t>("axis"), rank);
  require(groups >= 1, "group_size must be at least 1, but is ", groups);
  require(groups == 1 || axis != 0, "axis 0 holds the groups, and cannot be indexed");
  return axis;
}

/// The axes of size 1 that a vector of indices leaves out.
Ints omitted_axes(const AttributeReader& node, int data_rank, int index_rank) {
  const int axis = grouped_axis(node, data_rank);
  if (index_rank == data_rank) return {};
  const int first = node.attribute<int64_t>("group_size") > 1 ? 1 : 0;
  require(index_rank == first + 1, "the indices have rank ", index_rank, ", but ", first + 1, " or ", data_rank,
          " is expected");
  Ints axes;
  for (int k = first; k < data_rank; ++k) {
    if (k != axis) axes.push_back(k);
  }
  return axes;
}

template <class Size>
PerAxis<Size> aligned_sizes(const Signature& node, PerAxis<Size> indices) {
  for (const int64_t axis : omitted_axes(node, node.input(0).rank(), indices.size())) indices.insert(axis, 1);
  return indices;
}

Value aligned_indices(const Rule& r) {
  const Value indices = r.input(1);
  const Ints axes = omitted_axes(r, r.input(0).rank(), indices.rank());
  const Value wide = index_types.contains(indices.dtype()) ? indices : cast(indices, DType::int64);
  return axes.empty() ? wide : unsqueeze(wide, axes);
}

/// So a sum or a maximum of booleans is their or, and a product or a minimum their and.
Values reduce_as_numbers(const Rule& r) {
  const Value start = r.input(2) ? cast(r.input(2), DType::int64) : Value();
  const Values inputs = {cast(r.input(0), DType::int64), r.input(1), start};
  return cast(emit("ai.graphcore.ScatterReduce", inputs, r.attributes()), DType::boolean);
}

/// Indices that do not broadcast use only the leading corner of the data.
Values simplify_scatter_reduce(Rule& r) {
  if (r.input(0).dtype() == DType::boolean) return reduce_as_numbers(r);
  if (r.attribute<bool>("enable_index_broadcast")) return widen_for_combining(r);
  const Value data = r.input(0);
  if (data.has_rank() && r.input(1).has_rank()) {
    require(data.rank() == r.input(1).rank(), "without broadcasting, the indices ", r.input(1).dims(),
            " must have the rank of the data ", data.dims());
  }
  const Value corner = shape_of(r.input(1));
  const Value used = emit("Slice", {data, zeros_like(corner), corner});
  return emit("ai.graphcore.ScatterReduce", {used, r.input(1), r.input(2)}, r.attributes({"enable_index_broadcast"}));
}

void infer_scatter_reduce(Infer& c) {
  const auto size = c.attribute<int64_t>("axis_size");
  const auto groups = c.attribute<int64_t>("group_size");
  require(size >= 1, "axis_size must be at least 1, but is ", size);
  const Dims data = c.input(0).dims();
  const int axis = grouped_axis(c, data.size());
  Dims result = c.input(2) ? c.dims(2, "initial_values", data.size()) : data;
  result[axis] = c.input(2) ? same(result[axis], size, "the initial values' size and axis_size") : size;
  c.set(0, result);

  const Dims indices = aligned_sizes(c, c.input(1).dims());
  check_element_shapes(indices, data, result, axis);
  same(indices[axis], data[axis], "the numbers of indices and of positions on the axis");
  if (groups == 1) return;
  for (const Dim first : {data[0], indices[0], result[0]}) same(first, groups, "the size of axis 0 and group_size");
}

void scatter_reduce_gradient(Gradient& g) {
  const Value indices = aligned_indices(g);
  const Value shape = shape_of(g.input(0));
  const auto axis = g.attribute<int64_t>("axis");
  const auto gather = [&](Value table) { return gather_broadcast(table, indices, shape, axis); };
  const auto scatter = [&](Value table, Value list, Combine combine) {
    return scatter_broadcast(table, indices, list, axis, combine);
  };
  scatter_gradient(g, {2, 0, false, gather, scatter});
  if (reduction_of(g) != Combine::replace) return;

  // Of the elements that share an index, only the one that stays has a gradient.
  const Value dy = g.output_grad(0);
  const Value serials = reshape(iota(emit("Size", {g.input(0)})), shape);
  const Value winners = scatter(expand(scalar(DType::int64, 0), shape_of(dy)), serials, Combine::replace);
  g.set(0, where(equal(gather(winners), serials), gather(dy), 0.0));
}

Values expand_scatter_reduce(Rule& r) {
  const Value data = r.input(0);
  const int axis = grouped_axis(r, data.rank());
  const Combine combine = reduction_of(r);
  const Value indices = aligned_indices(r);
  Value start = r.input(2);
  if (!start) {
    const Value shape =
        concat({shape_of(data, 0, axis), ints({r.attribute<int64_t>("axis_size")}), shape_of(data, axis + 1)});
    start = expand(scalar(data.dtype(), combine == Combine::multiply ? 1 : 0), shape);
    // Any candidate can stand in for the 0, which takes no part in an extreme.
    if (combine == Combine::max || combine == Combine::min)
      start = scatter_broadcast(start, indices, data, axis, Combine::replace);
  }
  return scatter_broadcast(start, indices, data, axis, combine);
}

void zero_unreached_rows(RowPairs pairs, bool* reached, TensorView table) {
  std::fill_n(reached, pairs.rows, false);
  for (int64_t e = 0; e < pairs.count; ++e) reached[pairs.positions[e]] = true;
  const int64_t bytes = pairs.width * size_of(table.dtype());
  for (int64_t outer = 0; outer < pairs.outer; ++outer) {
    for (int64_t row = 0; row < pairs.rows; ++row) {
      if (!reached[row]) std::memset(table.raw() + (outer * pairs.rows + row) * bytes, 0, bytes);
    }
  }
}

Run prepare_scatter_reduce(Prepare& p) {
  const Combine combine = reduction_of(p);
  const ElementPairs element_pairs(p, aligned_sizes(p, p.input(1).shape()), p.input(0).shape(), p.output(0).shape(),
                                   grouped_axis(p, p.input(0).rank()));
  const RowScatter scatter(p, combine, p.input(0), p.output(0));
  const bool zeroes_unreached = !p.input(2) && (combine == Combine::max || combine == Combine::min);
  const auto reached = p.scratch<bool>(zeroes_unreached ? element_pairs.rows() : 0);
  if (p.input(2)) p.may_overwrite(0, 2);
  return [=](Call& call) {
    const TensorView y = call.output(0);
    const RowPairs pairs = element_pairs(call, call.input(1), Negative::refused);
    if (call.input(2)) {
      copy_tensor(y, call.input(2));
    } else {
      fill_identity(y, combine);
    }
    scatter(call, pairs, call.input(0), y);
    if (zeroes_unreached) zero_unreached_rows(pairs, reached(call), y);
  };
}

Values expand_grouped_gather(Rule& r) {
  const auto groups = r.attribute<int64_t>("group_size");
  const Value given = cast(r.input(1), DType::int64);
  if (groups == 1) return gather(r.input(0), given, r.attribute<int64_t>("axis"));
  const auto in_groups = [&](Value x) { return reshape(x, concat({ints({groups}), shape_of(x, 1)})); };
  const Value data = in_groups(r.input(0));
  const int axis = grouped_axis(r, data.rank());
  const Value lists = emit("Flatten", {in_groups(given)});
  const Ints omitted = omitted_axes(r, data.rank(), 2);
  const auto with_sizes = [&](Value sizes) {
    return concat({shape_of(data, 0, axis), sizes, shape_of(data, axis + 1)});
  };
  const Value taken = gather_broadcast(data, unsqueeze(lists, omitted), with_sizes(shape_of(lists, 1)), axis);
  return reshape(taken, with_sizes(shape_of(given, 1)));
}

Op scatter_reduce_schema(const Op& op) {
  return op.input("data", "T")
      .input("indices", integers)
      .input("initial_values", "T", param::optional)
      .output("y", "T")
      .type("T", numbers | DType::boolean)
      .required<int64_t>("axis_size")
      .attribute("axis", -1)
      .attribute("reduction", "sum")
      .attribute("group_size", 1)
      .attribute("enable_index_broadcast", 1);
}

}  // namespace

TENON_OPS(pack) {
  pack.know_opset("ai.graphcore", 1);

  scatter_reduce_schema(pack.op("ai.graphcore", "ScatterReduce", 1))
      .doc("Reduces the elements that share an index on an axis.")
      .simplify(simplify_scatter_reduce)
      .shape(infer_scatter_reduce)
      .gradient(scatter_reduce_gradient)
      .expansion(unchecked(expand_scatter_reduce))
      .kernel(numbers, prepare_scatter_reduce)
      .example(R"([7, 19], [7, 1] in 0..3 <axis_size = 4, axis = 0, reduction = "max">)");
  scatter_reduce_schema(pack.op("ai.graphcore", "GroupedScatterReduce", 1))
      .doc("Another name for ScatterReduce.")
      .expansion([](Rule& r) -> Values { return emit("ai.graphcore.ScatterReduce", r.inputs(), r.attributes()); })
      .example("[2, 7, 3], [2, 7, 3] in 0..3 <axis_size = 4, axis = 1, group_size = 2>");

  pack.op("ai.graphcore", "GroupedGather", 1)
      .doc("A Gather for each group along axis 0.")
      .input("data", "T")
      .input("indices", integers)
      .output("y", "T")
      .type("T", any_type)
      .attribute("axis", 0)
      .attribute("group_size", 1)
      .expansion(expand_grouped_gather);
}

}  // namespace tenon
