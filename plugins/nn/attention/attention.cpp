// Attention and RotaryEmbedding.
#include "plugins/nn/attention/attention.hpp"

#include <cmath>

#include "plugins/common/images.hpp"
#include "plugins/common/patterns.hpp"

namespace tenon {
namespace {

enum Input { query_input, key_input, value_input, mask_input, past_key, past_value, key_lengths };

Value size_along(Value x, int64_t axis) {
  return emit("Gather", {shape_of(x), scalar(DType::int64, static_cast<double>(axis))});
}
Value count_to(Value end) { return emit("Range", {scalar(DType::int64, 0), end, scalar(DType::int64, 1)}); }

/// As [batch, heads, length, size], from that or from [batch, length, heads * size].
Value with_heads(const Rule& r, Value x, const char* name, const char* heads) {
  require(x.rank() == 3 || x.rank() == 4, name, " has the shape ", x.dims(), ", but rank 3 or 4 is expected");
  const auto count = r.attribute_or<int64_t>(heads, 0);
  if (x.rank() == 3) {
    require(count > 0, name, " has rank 3, so ", heads, " must be given");
    return transpose(split_axis(x, 2, count), {0, 2, 1, 3});
  }
  require(count == 0 || !differs(x.dim(1), count), heads, " is ", count, ", but ", name, " has the shape ", x.dims());
  return x;
}

Value without_heads(Value y) { return merge_axes(transpose(y, {0, 2, 1, 3}), 2); }

/// What attn_mask and nonpad_kv_seqlen add to the scores against the keys k; false if nothing.
Value score_bias(const Rule& r, Value k) {
  const DType dtype = k.dtype();
  const Value hidden = scalar(dtype, -INFINITY);
  Value bias = r.input(mask_input);
  if (bias) {
    require(bias.rank() >= 1 && bias.rank() <= 4, "attn_mask has the shape ", bias.dims(),
            ", but rank 1 to 4 is expected");
    bias = bias.dtype() == DType::boolean ? where(bias, 0, hidden) : cast(bias, dtype);
    if (!(bias.dim(-1) == k.dim(2))) {
      const Value missing = emit("Max", {shape_of(k, 2, 3) - shape_of(bias, -1), ints({0})});
      bias = emit("Pad", {bias, concat({ints({0}), missing}), hidden, ints({-1})});
    }
  }
  if (!r.input(key_lengths)) return bias;
  const Value padding = where(count_to(size_along(k, 2)) < unsqueeze(r.input(key_lengths), {1, 2, 3}), 0, hidden);
  return bias ? bias + padding : padding;
}

/// Query heads that share a key head get an axis of their own, along which the keys broadcast.
class HeadGroups {
 public:
  HeadGroups(Value q, Value k) : key_heads_(shape_of(k, 1, 2)), needed_(!(q.dim(1) == k.dim(1))) {
    const bool known = q.dim(1).known() && k.dim(1).known();
    require(!known || (k.size(1) > 0 && q.size(1) % k.size(1) == 0), "the ", q.dim(1),
            " query heads cannot be shared out among ", k.dim(1), " key heads");
  }

  /// For an operand with 1 head, the keys' or the queries'.
  Value split(Value x) const {
    if (!needed_ || !x || x.rank() < 3) return x;
    const Value heads = shape_of(x, -3, -2);
    const Value outer = emit("Min", {heads, key_heads_});
    return reshape(x, concat({shape_of(x, 0, -3), outer, heads / outer, shape_of(x, -2)}));
  }

  Value merge(Value x) const { return needed_ ? merge_axes(x, 1, 3) : x; }

 private:
  Value key_heads_;
  bool needed_;
};

Values attention(Rule& r) {
  Value q = with_heads(r, r.input(query_input), "Q", "q_num_heads");
  Value k = with_heads(r, r.input(key_input), "K", "kv_num_heads");
  Value v = with_heads(r, r.input(value_input), "V", "kv_num_heads");
  same(k.dim(1), v.dim(1), "the heads of K and V");
  const bool has_past = static_cast<bool>(r.input(past_key));
  require(has_past == static_cast<bool>(r.input(past_value)), "past_key and past_value must be given together");
  if (has_past) {
    k = concat({r.input(past_key), k}, 2);
    v = concat({r.input(past_value), v}, 2);
  }
  const auto stage = r.attribute<int>("qk_matmul_output_mode");
  require(stage >= 0 && stage <= 3, "qk_matmul_output_mode is ", stage, ", but must be from 0 to 3");
  const auto softcap = r.attribute<double>("softcap");
  const bool causal = r.attribute<bool>("is_causal");
  const DType dtype = q.dtype();
  const DType precision = r.attribute_or("softmax_precision", dtype);
  require(floats.contains(precision), "softmax_precision is ", precision, ", but a float type is expected");

  double scale = r.attribute_or("scale", 1.0);
  if (!r.has_attribute("scale") && q.dim(3).known()) scale = 1 / std::sqrt(std::max<int64_t>(q.size(3), 1));
  if (!r.has_attribute("scale") && !q.dim(3).known()) q = q / emit("Sqrt", {cast(size_along(q, 3), dtype)});

  const HeadGroups groups(q, k);
  Value bias = groups.split(score_bias(r, k));
  const Value offset = has_past ? size_along(r.input(past_key), 2) : scalar(DType::int64, 0);
  const Value values = groups.split(cast(v, dtype));
  // The fused op computes in float32 or better, but shows no scores.
  const bool fuses = softcap <= 0 && !r.output(3) && (precision != DType::float64 || dtype == precision);
  Value y, shown;
  if (fuses) {
    if (causal && has_past) {
      const Value blank = expand(scalar(dtype, 0), concat({shape_of(q, 2, 3), shape_of(k, 2, 3)}));
      bias = hide_future(bias ? bias + blank : blank, offset);
    }
    y = emit("ai.tenon.FusedAttention", {groups.split(q), groups.split(k), values, bias},
             {{"scale", scale}, {"is_causal", causal && !has_past}});
  } else {
    const Value scores = scaled_scores(groups.split(q), groups.split(k), scale);
    Value masked = bias ? scores + bias : scores;
    if (causal) masked = hide_future(masked, offset);
    const Value capped = softcap > 0 ? emit("Tanh", {masked / softcap}) * softcap : masked;
    const Value weights = cast(emit("Softmax", {cast(capped, precision)}), dtype);
    y = emit("MatMul", {weights, values});
    shown = groups.merge(Values{scores, masked, capped, weights}[stage]);
  }
  y = groups.merge(y);
  return {r.input(query_input).rank() == 3 ? without_heads(y) : y, k, v, shown};
}

/// Turns pairs of channels by the angles of their positions.
Values rotary_embedding(Rule& r) {
  const bool packed = r.input(0).rank() == 3;
  Value x = r.input(0);
  if (packed) {
    require(r.attribute_or<int64_t>("num_heads", 0) > 0, "X has rank 3, so num_heads must be given");
    x = split_axis(x, 2, r.attribute<int64_t>("num_heads"));
  }
  require(x.rank() == 4, "X has the shape ", x.dims(), ", but rank 3 or 4 is expected");
  const auto rotated = r.attribute<int64_t>("rotary_embedding_dim");
  require(rotated >= 0 && (!x.dim(3).known() || rotated <= x.size(3)), "rotary_embedding_dim is ", rotated,
          ", but a head has ", x.dim(3), " channels");
  const Value front = rotated > 0 ? slice(x, 3, 0, rotated) : x;

  const bool interleaved = r.attribute<bool>("interleaved");
  const int64_t pair_axis = interleaved ? 4 : 3;
  const Value halves = split_axis(front, 3, 2);
  const Value pairs =
      interleaved ? reshape(front, concat({shape_of(halves, 0, 3), shape_of(halves, 4), ints({2})})) : halves;
  const auto table = [&](int i, const char* name) {
    const Value angles = r.input(3) ? emit("Gather", {r.input(i), r.input(3)}) : r.input(i);
    require(!differs(angles.dims(), {Dim(), Dim(), halves.dim(4)}), name, " has the shape ", r.input(i).dims(),
            ", but there are ", halves.dim(4), " pairs at each position of each sequence");
    return unsqueeze(angles, {packed ? 2 : 1, pair_axis});
  };
  const Value cos = table(1, "cos_cache");
  const Value sin = table(2, "sin_cache");
  const Value first = slice(pairs, pair_axis, 0, 1);
  const Value second = slice(pairs, pair_axis, 1, 2);
  Value y = reshape(concat({cos * first - sin * second, sin * first + cos * second}, pair_axis), shape_of(front));
  if (rotated > 0) y = concat({y, slice(x, 3, rotated, INT64_MAX)}, 3);
  return packed ? merge_axes(y, 2) : y;
}

}  // namespace

Value transpose_matrices(Value x) { return transpose(x, matrix_transposition(x.rank())); }

Ints inverse_order(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

Value scaled_scores(Value q, Value k, double scale) { return emit("MatMul", {q * scale, transpose_matrices(k)}); }

Value hide_future(Value scores, Value offset) {
  const Value last_seen = unsqueeze(count_to(size_along(scores, -2)) + offset, {1});
  return where(count_to(size_along(scores, -1)) <= last_seen, scores, -INFINITY);
}

TENON_OPS(pack) {
  pack.op("Attention", 23)
      .doc("Scaled dot-product attention, with shared key heads, masks and a cache of past keys and values.")
      .input("Q", "T1")
      .input("K", "T1")
      .input("V", "T2")
      .input("attn_mask", numbers | DType::boolean, param::optional)
      .input("past_key", "T1", param::optional)
      .input("past_value", "T2", param::optional)
      .input("nonpad_kv_seqlen", DType::int64, param::optional)
      .output("Y", "T1")
      .output("present_key", "T1", param::optional)
      .output("present_value", "T2", param::optional)
      .output("qk_matmul_output", "T1", param::optional)
      .type("T1", floats)
      .type("T2", floats)
      .attribute("is_causal", 0)
      .optional<int64_t>("kv_num_heads")
      .optional<int64_t>("q_num_heads")
      .attribute("qk_matmul_output_mode", 0)
      .optional<float>("scale")
      .attribute("softcap", 0.0F)
      .optional<int64_t>("softmax_precision")
      .expansion(attention)
      .example("[2, 4, 19, 8], [2, 2, 21, 8], [2, 2, 21, 5], [19, 21]");

  pack.op("RotaryEmbedding", 23)
      .doc("Turns pairs of each head's channels by angles that depend on the position.")
      .input("X", "T")
      .input("cos_cache", "T", param::setting)
      .input("sin_cache", "T", param::setting)
      .input("position_ids", DType::int64, param::optional)
      .output("Y", "T")
      .type("T", floats)
      .attribute("interleaved", 0)
      .optional<int64_t>("num_heads")
      .attribute("rotary_embedding_dim", 0)
      .expansion(rotary_embedding)
      .example("[2, 3, 4, 6], [2, 4, 3], [2, 4, 3]");
}

}  // namespace tenon
