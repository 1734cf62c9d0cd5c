// Rewrites that drop or merge data movement.
#include "plugins/tensor/movement.hpp"

namespace tenon {
namespace {

bool same_dims(Value a, Value b) { return a.has_rank() && b.has_rank() && a.dims() == b.dims(); }

/// Whether it is a constant whose elements all equal `number`.
bool is_all(Value value, int64_t number) {
  if (!value.constant()) return false;
  const Ints items = value.constant().ints();
  return std::all_of(items.begin(), items.end(), [&](int64_t item) { return item == number; });
}

/// For ops that change nothing if they keep the shape.
Values drop_if_shape_stays(Rule& r) { return same_dims(r.input(0), r.output(0)) ? Values(r.input(0)) : Values(); }

Values drop_whole_slice(Rule& r) { return !r.input(4) || is_all(r.input(4), 1) ? drop_if_shape_stays(r) : Values(); }

Values drop_empty_pad(Rule& r) { return is_all(r.input(1), 0) ? Values(r.input(0)) : Values(); }

constexpr const char* reshaping_ops[] = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"};

/// The start of the chain of reshapes that leads to x.
Value before_reshapes(Value x) {
  const Node node = x.producer();
  const bool reshaped =
      std::any_of(std::begin(reshaping_ops), std::end(reshaping_ops), [&](const char* op) { return node.is(op); });
  return reshaped ? before_reshapes(node.input(0)) : x;
}

Values merge_reshapes(Rule& r) {
  const Value source = before_reshapes(r.input(0));
  if (same_dims(source, r.output(0))) return source;
  if (source == r.input(0)) return drop_if_shape_stays(r);
  if (!r.output(0).has_shape()) return {};
  const Shape shape = r.output(0).shape();
  return reshape(source, ints({shape.begin(), shape.end()}));
}

Values merge_transposes(Rule& r) {
  const Node first = r.input(0).producer("Transpose");
  if (!first || !r.input(0).has_rank()) return {};
  const Ints inner = permutation(first, r.input(0).rank());
  Ints perm = permutation(r, r.input(0).rank());
  for (int64_t& axis : perm) axis = inner[axis];
  return transpose(first.input(0), perm);
}

/// Whether every value of `narrow` is one of `wide`.
bool holds_exactly(DType wide, DType narrow) {
  if (narrow == DType::boolean) return numbers.contains(wide);
  if (bits_of(wide) <= bits_of(narrow)) return false;
  if (floats.contains(narrow)) return floats.contains(wide);
  return integers.contains(narrow) && signed_ints.contains(wide);
}

Values skip_exact_cast(Rule& r) {
  const Node first = r.input(0).producer("Cast");
  if (!first || !holds_exactly(r.input(0).dtype(), first.input(0).dtype())) return {};
  return emit("Cast", {first.input(0)}, r.attributes());
}

}  // namespace

TENON_OPS(pack) {
  // Exporters leave idle nodes inside the patterns that other rewrites look for, so these go first as well.
  for (const Stage stage : {Stage::recognize, Stage::simplify}) {
    pack.rewrite("drop an idle Expand", "Expand", stage, drop_if_shape_stays);
    pack.rewrite("drop an idle Tile", "Tile", stage, drop_if_shape_stays);
    pack.rewrite("drop an idle Slice", "Slice", stage, drop_whole_slice);
    pack.rewrite("drop an idle Pad", "Pad", stage, drop_empty_pad);
  }
  for (const char* op : reshaping_ops) pack.rewrite("merge reshapes", op, Stage::simplify, merge_reshapes);
  pack.rewrite("merge transposes", "Transpose", Stage::simplify, merge_transposes);
  pack.rewrite("skip an exact Cast", "Cast", Stage::simplify, skip_exact_cast);
}

}  // namespace tenon
