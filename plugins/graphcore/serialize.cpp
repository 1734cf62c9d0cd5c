// A MatMul that is annotated to be computed in parts.
#include <algorithm>
#include <numeric>

#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

constexpr int64_t most_parts = 1024;

/// Part i of n ends at size * (i + 1) / n.
Values in_parts(Value x, int64_t axis, int64_t count) {
  Ints edges(count + 1);
  std::iota(edges.begin(), edges.end(), 0);
  const Value ends = shape_of(x, x.rank() + axis, x.rank() + axis + 1) * ints(edges) / ints({count});
  const Value sizes = slice(ends, 0, 1, count + 1) - slice(ends, 0, 0, count);
  return emit(static_cast<int>(count), "Split", {x, sizes}, {{"axis", axis}});
}

Values serialize_product(Rule& r) {
  // The parts and their gradients inherit the annotation, but do not have it among their own attributes.
  const auto is_mode = [](const Attribute& own) { return std::string_view(own.name()) == "__serialize_matmul_mode"; };
  if (std::ranges::none_of(r.attributes(), is_mode)) return {};
  const auto mode = r.attribute<std::string>("__serialize_matmul_mode");
  const int64_t count = std::min(r.attribute_or("__serialize_matmul_factor", int64_t{0}), most_parts);
  const Value a = r.input(0);
  const Value b = r.input(1);
  if (count < 2 || !a.has_rank() || !b.has_rank() || a.rank() < 2 || b.rank() < 2) return {};

  Values products;
  if (mode == "input_channels") {
    for (const Value rows : in_parts(a, -2, count)) products.push_back(emit("MatMul", {rows, b}));
    return concat(products, -2);
  }
  if (mode == "output_channels") {
    for (const Value columns : in_parts(b, -1, count)) products.push_back(emit("MatMul", {a, columns}));
    return concat(products, -1);
  }
  if (mode != "reducing_dim") return {};
  const bool widens = halves.contains(a.dtype()) && r.attribute_or("__serialize_matmul_precision", false);
  const DType sum_type = widens ? DType::float32 : a.dtype();
  const Values left = in_parts(a, -1, count);
  const Values right = in_parts(b, -2, count);
  Value sum;
  for (int64_t i = 0; i < count; ++i) {
    const Value product = emit("MatMul", {cast(left[i], sum_type), cast(right[i], sum_type)});
    sum = sum ? sum + product : product;
  }
  return cast(sum, a.dtype());
}

}  // namespace

TENON_OPS(pack) { pack.rewrite("serialized product", "MatMul", Stage::recognize, serialize_product); }

}  // namespace tenon
