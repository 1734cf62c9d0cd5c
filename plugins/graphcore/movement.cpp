// Ops that move or select elements, with attributes where ONNX has inputs.
#include <limits>
#include <numeric>

#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

Value repeated(size_t count, int64_t item) { return ints(Ints(count, item)); }

/// Counted from the front, and ascending.
Ints distinct_axes(Ints axes, int rank, const char* name) {
  for (int64_t& axis : axes) axis = normalize_axis(axis, rank);
  std::sort(axes.begin(), axes.end());
  require(std::adjacent_find(axes.begin(), axes.end()) == axes.end(), name, " names an axis twice: ", axes);
  return axes;
}

Values expand_reverse(Rule& r) {
  const Value x = r.input(0);
  auto axes = r.attribute<Ints>("dimensions");
  if (axes.empty()) return x;
  if (x.has_rank()) axes = distinct_axes(axes, x.rank(), "dimensions");
  const Value back = repeated(axes.size(), -1);
  return emit("Slice", {x, back, repeated(axes.size(), std::numeric_limits<int64_t>::min()), ints(axes), back});
}

Values expand_slice(Rule& r) {
  const Value axes =
      r.has_attribute("axes") && !r.attribute<Ints>("axes").empty() ? ints(r.attribute<Ints>("axes")) : Value();
  return emit("Slice", {r.input(0), ints(r.attribute<Ints>("starts")), ints(r.attribute<Ints>("ends")), axes});
}

Values expand_subsample(Rule& r) {
  const Value x = r.input(0);
  const auto strides = r.attribute<Ints>("strides");
  for (const int64_t stride : strides) require(stride > 0, "strides is ", strides, ", but each must be positive");
  if (x.has_rank()) {
    require(std::ssize(strides) == x.rank(), "strides is ", strides, ", but needs one for each axis of ", x.dims());
  }
  if (strides.empty()) return x;
  const Value ends = repeated(strides.size(), std::numeric_limits<int64_t>::max());
  return emit("Slice", {x, repeated(strides.size(), 0), ends, Value(), ints(strides)});
}

/// The lower median of n values is the last of the (n + 1) / 2 least.
Values expand_reduce_median(Rule& r) {
  const Value x = r.input(0);
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  const Ints axes = distinct_axes(r.attribute_or("axes", order), x.rank(), "axes");
  for (const int64_t axis : axes) {
    require(x.dim(axis) != 0, "axis ", axis, " of the shape ", x.dims(), " is empty, and so has no median");
    std::erase(order, axis);
  }
  const int64_t kept = std::ssize(order);
  order.insert(order.end(), axes.begin(), axes.end());

  const Value moved = std::is_sorted(order.begin(), order.end()) ? x : transpose(x, order);
  const Value count = reduce("ReduceProd", shape_of(moved, kept), {}, true);
  const Value rows = reshape(moved, concat({shape_of(moved, 0, kept), count}));
  Values results = emit(2, "TopK", {rows, (count + 1) / 2}, {{"largest", 0}});
  for (Value& result : results) {
    result = emit("Gather", {result, scalar(DType::int64, -1)}, {{"axis", kept}});
    if (r.attribute<bool>("keepdims") && !axes.empty()) result = unsqueeze(result, axes);
  }
  return {results[0], cast(results[1], DType::int32)};
}

}  // namespace

TENON_OPS(pack) {
  graphcore_unary(pack, "Reshape", any_type, "Gives x a new shape, in which 0 copies a size and -1 takes the rest.")
      .required<Ints>("shape")
      .expansion([](Rule& r) {
        return emit("Reshape", {r.input(0), ints(r.attribute<Ints>("shape"))});
      })
      .example("[2, 3, 4] <shape = [0, -1]>");

  graphcore_unary(pack, "Reverse", any_type, "Flips the axes that `dimensions` lists.")
      .required<Ints>("dimensions")
      .expansion(expand_reverse)
      .example("[2, 3, 4] <dimensions = [0, 2]>");

  graphcore_unary(pack, "Slice", any_type, "The part of x from `starts` to `ends`, which are clamped to its sizes.")
      .required<Ints>("starts")
      .required<Ints>("ends")
      .optional<Ints>("axes")
      .expansion(expand_slice)
      .example("[4, 5] <starts = [1], ends = [3], axes = [1]>");

  graphcore_unary(pack, "Subsample", any_type, "Every `strides`-th element along each axis, from the first on.")
      .required<Ints>("strides")
      .expansion(expand_subsample)
      .example("[4, 5] <strides = [2, 3]>");

  graphcore_unary(pack, "DepthToSpace", any_type, "Moves channels into square blocks of pixels.")
      .required<int64_t>("blocksize")
      .choice("mode", {"DCR", "CRD"})
      .expansion([](Rule& r) { return emit("DepthToSpace", r.inputs(), r.attributes()); })
      .example("[2, 8, 2, 3] <blocksize = 2>");

  graphcore_op(pack, "ReduceMedian", "The lower median over the axes, and its position among them, flattened.")
      .type("T", numbers)
      .input("x", "T")
      .output("values", "T")
      .output("indices", DType::int32, param::optional)
      .optional<Ints>("axes")
      .attribute("keepdims", 1)
      .expansion(expand_reduce_median);
}

}  // namespace tenon
