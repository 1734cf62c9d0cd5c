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

/// For each score, whether its key's position is at most its query's.
Value not_later(Value scores) {
  return count_to(size_along(scores, -1)) <= unsqueeze(count_to(size_along(scores, -2)), {1});
}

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

/// The position of each query among the keys, as [queries, 1] or with a cache of fixed size [batch, 1, queries, 1].
Value query_positions(const Rule& r, Value q) {
  const Value own = unsqueeze(count_to(size_along(q, 2)), {1});
  if (r.input(past_key)) return own + size_along(r.input(past_key), 2);
  if (r.input(key_lengths)) return own + (unsqueeze(r.input(key_lengths), {1, 2, 3}) - size_along(q, 2));
  return own;
}

/// How far a query sees to one side of its position; -1 for no limit.
int64_t window_size(const Rule& r, const char* name) {
  const auto size = r.attribute<int64_t>(name);
  require(size >= -1, name, " is ", size, ", but must be -1 or more");
  return size;
}

/// Which keys their positions let each query see; false if all.
Value within_reach(const Rule& r, Value q, Value k, bool causal) {
  const Value keys = count_to(size_along(k, 2));
  const Value ahead = keys - query_positions(r, q);
  const int64_t left = window_size(r, "left_window_size");
  const int64_t right = window_size(r, "right_window_size");
  Value seen;
  const auto restrict_to = [&](Value allowed) { seen = seen ? emit("And", {seen, allowed}) : allowed; };
  if (left >= 0) restrict_to(ahead >= ints({-left}));
  if (causal || right >= 0) restrict_to(ahead <= ints({causal ? 0 : right}));
  if (r.input(key_lengths)) restrict_to(keys < unsqueeze(r.input(key_lengths), {1, 2, 3}));
  return seen;
}

/// attn_mask as numbers to add to the scores against the keys k; false if there is none.
Value given_mask(const Rule& r, Value k) {
  Value mask = r.input(mask_input);
  if (!mask) return mask;
  require(mask.rank() >= 1 && mask.rank() <= 4, "attn_mask has the shape ", mask.dims(),
          ", but rank 1 to 4 is expected");
  const Value hidden = scalar(k.dtype(), -INFINITY);
  mask = mask.dtype() == DType::boolean ? where(mask, 0, hidden) : cast(mask, k.dtype());
  if (mask.dim(-1) == k.dim(2)) return mask;
  const Value missing = emit("Max", {shape_of(k, 2, 3) - shape_of(mask, -1), ints({0})});
  return emit("Pad", {mask, concat({ints({0}), missing}), hidden, ints({-1})});
}

/// A causal diagonal that starts at the first key needs no mask. All else that hides keys goes into one.
Masking masking_of(const Rule& r, Value q, Value k) {
  const bool causal = r.attribute<bool>("is_causal");
  const bool is_shifted = r.input(past_key) || r.input(key_lengths);
  Value mask = given_mask(r, k);
  if (const Value seen = within_reach(r, q, k, causal && is_shifted)) {
    mask = where(seen, mask ? mask : scalar(k.dtype(), 0), -INFINITY);
  }
  return {.mask = mask, .causal = causal && !is_shifted, .mode = Masking::Mode::skip};
}

/// Whether all elements along an axis are -inf. The axis stays.
Value all_hidden(Value x, int64_t axis) {
  return equal(reduce("ReduceMax", x, {axis}, true), scalar(x.dtype(), -INFINITY));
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
  const DType dtype = q.dtype();
  const DType precision = r.attribute_or("softmax_precision", dtype);
  require(floats.contains(precision), "softmax_precision is ", precision, ", but a float type is expected");

  double scale = r.attribute_or("scale", 1.0);
  if (!r.has_attribute("scale") && q.dim(3).known()) scale = 1 / std::sqrt(std::max<int64_t>(q.size(3), 1));
  if (!r.has_attribute("scale") && !q.dim(3).known()) q = q / emit("Sqrt", {cast(size_along(q, 3), dtype)});

  const HeadGroups groups(q, k);
  Masking masking = masking_of(r, q, k);
  masking.mask = groups.split(masking.mask);
  const Value queries = groups.split(q);
  const Value keys = groups.split(k);
  const Value values = groups.split(cast(v, dtype));
  // The fused op computes in float32 or better, but shows no scores.
  const bool fuses = softcap <= 0 && !r.output(3) && (precision != DType::float64 || dtype == precision);
  Value y, shown;
  if (fuses) {
    y = emit("ai.tenon.FusedAttention", {queries, keys, values, masking.mask},
             {{"scale", scale}, {"is_causal", masking.causal}, {"masking", "skip"}});
  } else {
    const bool shows_hidden_scores = r.output(3) && stage < 2;
    const Value scores = scaled_scores(queries, shows_hidden_scores ? keys : masking.readable(keys), scale);
    const Value capped = softcap > 0 ? emit("Tanh", {scores / softcap}) * softcap : scores;
    const Value masked = masking.apply(capped);
    const Value weights = cast(masking.weigh(cast(masked, precision)), dtype);
    y = emit("MatMul", {weights, masking.readable(values)});
    shown = groups.merge(Values{scores, capped, masked, weights}[stage]);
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

  const Value halves = split_axis(front, 3, 2);
  const auto table = [&](int i, const char* name) {
    const Value angles = r.input(3) ? emit("Gather", {r.input(i), r.input(3)}) : r.input(i);
    require(!differs(angles.dims(), {Dim(), Dim(), halves.dim(4)}), name, " has the shape ", r.input(i).dims(),
            ", but there are ", halves.dim(4), " pairs at each position of each sequence");
    return unsqueeze(angles, {packed ? 2 : 1});
  };
  const Value turned = emit("ai.tenon.RotatePairs", {front, table(1, "cos_cache"), table(2, "sin_cache")},
                            {{"interleaved", r.attribute<bool>("interleaved")}});
  Value y = reshape(turned, shape_of(front));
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

Value Masking::apply(Value scores) const {
  const Value bias = later_mask != 0 ? where(not_later(scores), scalar(scores.dtype(), 0), later_mask) : mask;
  if (bias) scores = scores + bias;
  if (bias && mode != Mode::add) scores = where(equal(bias, scalar(bias.dtype(), -INFINITY)), -INFINITY, scores);
  return causal ? where(not_later(scores), scores, -INFINITY) : scores;
}

Value Masking::weigh(Value masked) const {
  const Value weights = emit("Softmax", {masked});
  if (nan_to_zero) return where(emit("IsNaN", {weights}), 0, weights);
  if (!mask || mode != Mode::skip) return weights;
  return where(all_hidden(causal ? masked : mask, -1), 0, weights);
}

Value Masking::readable(Value x) const {
  if (!mask || mode != Mode::skip) return x;
  const Value by_query = expand(mask, ints({1, 1}));
  return where(transpose_matrices(all_hidden(by_query, -2)), 0, x);
}

TENON_OPS(pack) {
  pack.op("Attention", 23)
      .doc(
          "Scaled dot-product attention, with shared key heads, masks, windows and a cache of past keys and values. "
          "A query that sees no key gives 0, and what hidden keys hold does not matter.")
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
      .attribute("left_window_size", -1)
      .attribute("right_window_size", -1)
      .traits(trait::safe_in_bf16)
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
