#include "plugins/nn/attention/operands.hpp"

#include <numeric>

namespace tenon::fused {
namespace {

template <class T>
PerAxis<T> to_logical(const PerAxis<T>& stored, const Ints& order) {
  PerAxis<T> logical;
  for (const int64_t axis : order) logical.push_back(stored[axis]);
  return logical;
}

Dims to_stored(const Dims& logical, const Ints& order) {
  Dims stored = logical;
  for (int i = 0; i < logical.size(); ++i) stored[order[i]] = logical[i];
  return stored;
}

/// Grouped keys and values stand for their repeated heads, and for no more rows than the extent has.
Dims logical_dims(const Signature& s, Operand operand) {
  Dims dims = to_logical(s.input(operand).dims(), order_of(s, operand, s.input(operand).rank()));
  if (operand == query || !s.has_attribute("groups")) return dims;
  const auto groups = s.attribute<int64_t>("groups");
  require(groups >= 1 && dims.size() >= 3, "groups is ", groups, " for a rank of ", dims.size(),
          ", but must be positive, for a rank of 3 or more");
  dims[-3] = dims[-3] * groups;
  if (!s.input(extent_input)) return dims;
  const Dim length = s.input(extent_input).dims()[-2];
  require(!length.known() || !dims[-2].known() || length.raw() <= dims[-2].raw(), "the extent has ", length,
          " rows, but K or V only ", dims[-2]);
  dims[-2] = length;
  return dims;
}

}  // namespace

Op attention_schema(const Pack& pack, const char* name) {
  return pack.op("ai.tenon", name, 1)
      .input("Q", "T", param::broadcasts)
      .input("K", "T", param::broadcasts)
      .input("V", "T", param::broadcasts)
      .input("mask", "T", param::optional | param::broadcasts)
      .type("T", floats)
      .attribute("scale", 1.0F)
      .attribute("is_causal", 0)
      .optional<float>("later_mask")
      .choice("masking", {"add", "select", "skip"})
      .attribute("nan_to_zero", 0)
      .optional<Ints>("q_perm")
      .optional<Ints>("k_perm")
      .optional<Ints>("v_perm")
      .optional<Ints>("y_perm");
}

Ints order_of(const AttributeReader& node, int operand, int rank) {
  Ints identity(rank);
  std::iota(identity.begin(), identity.end(), 0);
  if (operand == mask || !node.has_attribute(order_names[operand])) return identity;
  const auto order = node.attribute<Ints>(order_names[operand]);
  require(std::is_permutation(order.begin(), order.end(), identity.begin(), identity.end()) && order.back() == rank - 1,
          order_names[operand], " is ", order, ", but must permute ", rank, " axes and keep the last");
  return order;
}

std::array<Dims, operand_count> full_dims(const Signature& s) {
  const int rank = s.input(query).rank();
  require(rank >= 2 && s.input(key).rank() == rank && s.input(value).rank() == rank &&
              (!s.input(mask) || s.input(mask).rank() <= rank),
          "Q has rank ", rank, ", but it must be 2 or more, as that of K and V, and no less than the mask's");
  require(!s.has_attribute("later_mask") || !s.input(mask), "later_mask stands for a mask, but one is given too");
  const Dims q = logical_dims(s, query);
  const Dims k = logical_dims(s, key);
  const Dims v = logical_dims(s, value);
  Dims scores =
      broadcast(broadcast(q.slice(0, rank - 2), k.slice(0, rank - 2)), v.slice(0, rank - 2)).append({q[-2], k[-2]});
  if (s.input(mask)) scores = broadcast(scores, s.input(mask).dims());
  const Dim width = same(q[-1], k[-1], "the head sizes of Q and K");
  const Dim keys = same(scores[-1], v[-2], "the lengths of K and V");
  const auto matrices = [&](Dim rows, Dim columns) { return scores.slice(0, rank - 2).append({rows, columns}); };
  return {matrices(scores[-2], width), matrices(keys, width), matrices(keys, v[-1]), matrices(scores[-2], keys),
          matrices(scores[-2], v[-1])};
}

Dims stored_dims(const Signature& s, int operand) {
  const Dims dims = full_dims(s)[operand];
  return to_stored(dims, order_of(s, operand, dims.size()));
}

Operands::Operands(const Prepare& p, TypeView y) {
  const auto dims = full_dims(p);
  for (const Dim size : dims[query].slice(0, dims[query].size() - 2)) leading.push_back(size.raw());
  heads = leading.product();
  queries = dims[query][-2].raw();
  keys = dims[key][-2].raw();
  width = dims[key][-1].raw();
  value_width = dims[value][-1].raw();
  for (const Operand i : {query, key, value, mask}) layouts[i] = layout_of(p, i, p.input(i));
  layouts[result] = layout_of(p, result, y);
}

Layout Operands::layout_of(const Prepare& p, Operand operand, TypeView tensor) const {
  if (!tensor) return {};
  const int rank = leading.size() + 2;
  const Shape shape = Shape::filled(rank - tensor.rank(), 1).append(tensor.shape());
  Layout layout{leading, to_logical(broadcast_strides(shape, shape), order_of(p, operand, rank))};
  layout.row_stride = layout.strides[-2];
  if (operand == key || operand == value) layout.groups = p.attribute_or<int64_t>("groups", 1);
  if (layout.groups > 1) layout.heads[-1] = std::max<int64_t>(layout.heads[-1] / layout.groups, 1);
  return layout;
}

}  // namespace tenon::fused
