#include "plugins/microsoft/heads.hpp"

#include <algorithm>
#include <cmath>

namespace tenon {
namespace {

/// Gives each head of the queries its own copy.
Value repeat_heads(Value x, Value q) {
  if (x.dim(1) == q.dim(1)) return x;
  const Value heads = axis_size(q, 1);
  return gather(x, iota(heads) / (heads / axis_size(x, 1)), 1);
}

Value over_root_of_size(Value x, Value heads) { return x / emit("Sqrt", {cast(axis_size(heads, 3), x.dtype())}); }

Values rotary_embedding(Rule& r) {
  const Value x = r.input(0);
  require(x.rank() == 3 || x.rank() == 4, "input has the shape ", x.dims(), ", but rank 3 or 4 is expected");
  require(r.attribute_or("scale", 1.0) == 1, "scale is ", r.attribute_or("scale", 1.0), ", but only 1 has a meaning");
  const auto heads = r.attribute<int32_t>("num_heads");
  const auto rotated = r.attribute<int32_t>("rotary_embedding_dim");
  require(rotated == 0 || (rotated > 0 && heads > 0), "rotary_embedding_dim is ", rotated, ", and num_heads ", heads,
          ", but both must be positive");
  const auto table = [&](int i) { return rotated > 0 ? slice(r.input(i), 1, 0, rotated / 2) : r.input(i); };
  const Value length = axis_size(x, x.rank() - 2);
  Value positions = r.input(1);
  if (positions.rank() < 2) positions = single(positions, "position_ids") + iota(length);
  positions = expand(positions, concat({axis_size(x, 0), length}));
  const bool interleaved = r.attribute<bool>("interleaved");
  if (x.rank() == 4) return rotate_heads(x, table(2), table(3), positions, interleaved);
  // Each token becomes a sequence of its own, which needs no transposes.
  const Value size = rotated > 0 ? axis_size(x, 2) / ints({heads}) : axis_size(table(2), 1) * 2;
  const Value tokens = reshape(x, concat({axis_size(x, 0) * length, axis_size(x, 2) / size, ints({1}), size}));
  return reshape(rotate_heads(tokens, table(2), table(3), unsqueeze(as_vector(positions), {1}), interleaved),
                 shape_of(x));
}

}  // namespace

Value split_heads(Value x, int64_t heads) {
  expect_dims(x, "a query, key or value", unknown_dims(3));
  return transpose(split_axis(x, 2, heads), {0, 2, 1, 3});
}

Value merge_heads(Value x) { return merge_axes(transpose(x, {0, 2, 1, 3}), 2); }

Attending::Attending(const Node& node, Value queries, Value keys, Value values)
    : q(widened(queries)),
      k(cast(keys, q.dtype())),
      v(cast(values, q.dtype())),
      scale(node.attribute_or("scale", 0.0)) {}

void Attending::add_bias(Value term) {
  if (term) bias = plus(cast(term, q.dtype()), bias);
}

void Attending::hide(Value visible, double fill) { add_bias(where(visible, scalar(q.dtype(), 0), fill)); }

Attending::Result Attending::run() const {
  const bool fuses = softcap == 0 && !sinks && !shows_scores;
  if (fuses && q.dim(1) == k.dim(1)) {
    const bool knows_scale = scale != 0 || q.dim(3).known();
    const double factor = scale != 0 ? scale : knows_scale ? 1 / std::sqrt(std::max<int64_t>(q.size(3), 1)) : 1;
    const Values inputs{knows_scale ? q : over_root_of_size(q, q), k, v, bias};
    return {merge_heads(emit("ai.tenon.FusedAttention", inputs, {{"scale", factor}, {"is_causal", is_causal}}))};
  }
  if (fuses) {
    Attributes attributes{{"is_causal", is_causal}};
    if (scale != 0) attributes.emplace_back("scale", scale);
    // Runtimes differ on a mask with too few queries or keys.
    const Value mask = bias ? expand(bias, concat({axis_size(q, 2), axis_size(k, 2)})) : bias;
    return {merge_heads(emit("Attention", {q, k, v, mask}, attributes))};
  }
  const Value products = emit("MatMul", {q, transpose(repeat_heads(k, q), {0, 1, 3, 2})});
  Value scores = scale != 0 ? products * scale : over_root_of_size(products, q);
  if (softcap != 0) scores = emit("Tanh", {scores / softcap}) * softcap;
  scores = plus(scores, bias);
  if (is_causal) scores = where(iota(axis_size(k, 2)) <= unsqueeze(iota(axis_size(q, 2)), {1}), scores, -INFINITY);
  Value weights = emit("Softmax", {scores});
  if (sinks) {
    const Value column = expand(along_axis(cast(sinks, q.dtype()), 2), concat({shape_of(scores, 0, 3), ints({1})}));
    weights = slice(emit("Softmax", {concat({scores, column}, 3)}), 3, 0, -1);
  }
  return {merge_heads(emit("MatMul", {weights, repeat_heads(v, q)})), scores, weights};
}

Value rotate_heads(Value x, Value cos, Value sin, Value positions, bool interleaved) {
  expect_dims(cos, "cos_cache", unknown_dims(2));
  const Dim channels = dim_of(cos, 1) * 2;
  const bool is_partial = channels.known() && !(channels == dim_of(x, 3));
  return emit("RotaryEmbedding", {x, cos, sin, positions},
              {{"interleaved", interleaved}, {"rotary_embedding_dim", is_partial ? channels.raw() : 0}});
}

TENON_OPS(pack) {
  microsoft_op(pack, "RotaryEmbedding", "Turns pairs of each head's channels by angles that depend on the position.")
      .type("T", floats)
      .input("input", "T")
      .input("position_ids", DType::int64)
      .input("cos_cache", "T", param::setting)
      .input("sin_cache", "T", param::setting)
      .output("output", "T")
      .attribute("num_heads", 0)
      .attribute("rotary_embedding_dim", 0)
      .attribute("interleaved", 0)
      .attribute("is_packed_batching", 0)
      .optional<float>("scale")
      .expansion(rotary_embedding)
      .example("[2, 3, 8], int64[2, 3] in 0..4, [5, 2], [5, 2]");
}

}  // namespace tenon
