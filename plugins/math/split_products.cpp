// A linear layer whose result is only cut into runs of columns, such as queries, keys and values, becomes a layer for
// each. No result is copied then, and each product can take in what follows it.
#include "plugins/common/patterns.hpp"

namespace tenon {
namespace {

/// x w + bias
struct JoinedLayer {
  static std::optional<JoinedLayer> that_makes(Value y) {
    if (const Node product = y.producer("MatMul")) return JoinedLayer{product.input(0), product.input(1)};
    const Node sum = y.producer("Add");
    for (int side = 0; sum && side < 2; ++side) {
      const Node product = sum.input(side).producer("MatMul");
      const Value bias = sum.input(1 - side);
      if (!product || !sum.input(side).used_once() || !bias.has_shape() || bias.rank() != 1) continue;
      if (bias.dim(0) == sum.input(side).dim(-1)) return JoinedLayer{product.input(0), product.input(1), bias};
    }
    return std::nullopt;
  }

  /// A constant is cut once. A weight that trains is cut in every step, so it must be much smaller than the result.
  bool pays_to_cut() const {
    if (!w.has_shape() || w.rank() != 2 || w.dtype() != DType::float32 || !x.has_rank() || x.rank() < 2) return false;
    const Dim rows = x.dims().product(0, x.rank() - 1);
    if (w.constant()) return rows != 1 && w.used_once();
    return !w.producer() && rows.known() && rows.raw() >= 2 * w.size(0);
  }

  Value columns(int64_t first, int64_t last) const {
    const Value product = emit("MatMul", {x, slice(w, 1, first, last)});
    return bias ? product + slice(bias, 0, first, last) : product;
  }

  Value x;
  Value w;
  Value bias;
};

/// Whether a node takes one run of known columns of y.
bool slices_columns(const Node& node, Value y) {
  if (!node.is("Slice") || node.input(0) != y || !constant_number(node.input(1))) return false;
  const double axis = constant_number(node.input(3)).value_or(0);
  const bool is_dense = !node.input(4) || constant_number(node.input(4)) == 1;
  return is_dense && (axis == -1 || axis == y.rank() - 1) && node.output(0).dim(-1).known();
}

Values slice_layer(Rule& r) {
  const Value y = r.input(0);
  const std::optional<JoinedLayer> layer = y.has_rank() ? JoinedLayer::that_makes(y) : std::nullopt;
  if (!layer || !layer->pays_to_cut()) return {};
  const int64_t width = layer->w.size(1);
  int64_t taken = 0;
  for (const Node& reader : y.consumers()) {
    if (!slices_columns(reader, y)) return {};
    taken += reader.output(0).size(-1);
  }
  if (taken > width) return {};
  const auto start = r.input(1).constant().scalar<int64_t>();
  const int64_t first = std::clamp<int64_t>(start < 0 ? start + width : start, 0, width);
  return layer->columns(first, first + r.output(0).size(-1));
}

Values split_layer(Rule& r) {
  const Value y = r.input(0);
  const std::optional<JoinedLayer> layer = y.has_rank() ? JoinedLayer::that_makes(y) : std::nullopt;
  if (!layer || !y.used_once() || !layer->pays_to_cut()) return {};
  if (normalize_axis(r.attribute<int64_t>("axis"), y.rank()) != y.rank() - 1) return {};
  for (int i = 0; i < r.output_count(); ++i) {
    if (!r.output(i) || !r.output(i).dim(-1).known()) return {};
  }
  Values parts;
  for (int64_t i = 0, first = 0; i < r.output_count(); ++i) {
    const int64_t last = first + r.output(static_cast<int>(i)).size(-1);
    parts.push_back(layer->columns(std::exchange(first, last), last));
  }
  return parts;
}

}  // namespace

TENON_OPS(pack) {
  pack.rewrite("a layer for each slice", "Slice", Stage::recognize, slice_layer);
  pack.rewrite("a layer for each part", "Split", Stage::recognize, split_layer);
}

}  // namespace tenon
