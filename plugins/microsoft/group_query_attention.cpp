// Attention in which several heads of queries share one of keys and values, with a cache that each sequence of a batch
// has filled to its own length.
#include <array>
#include <cmath>

#include "plugins/microsoft/heads.hpp"

namespace tenon {
namespace {

// clang-format off
enum GroupQueryInput {
  query_input, key_input, value_input, past_key, past_value, last_positions, total_length, cos_table, sin_table,
  given_positions, score_bias, head_sinks, key_scale, value_scale, query_gain, key_gain, query_lengths
};
// clang-format on

Value least(Value a, Value b) { return emit("Min", {a, b}); }
Value greatest(Value a, Value b) { return emit("Max", {a, b}); }

/// The queries, keys and values, each with its heads.
std::array<Value, 3> group_query_operands(const Rule& r) {
  const int64_t heads = positive_attribute(r, "num_heads");
  const int64_t kv_heads = positive_attribute(r, "kv_num_heads");
  require(heads % kv_heads == 0, "num_heads is ", heads, ", which is no multiple of kv_num_heads, ", kv_heads);
  require(!r.input(key_input) == !r.input(value_input), "key and value must be given together");
  if (r.input(key_input)) {
    return {split_heads(r.input(query_input), heads), split_heads(r.input(key_input), kv_heads),
            split_heads(r.input(value_input), kv_heads)};
  }
  const Value all = split_heads(r.input(query_input), heads + 2 * kv_heads);
  const Values parts = emit(3, "Split", {all, ints({heads, kv_heads, kv_heads})}, {{"axis", 1}});
  return {parts[0], parts[1], parts[2]};
}

/// How the keys or the values are stored in their cache.
class CacheCoding {
 public:
  CacheCoding(const Rule& r, const char* attribute, Value past, Value scale, Value added) : dtype_(added.dtype()) {
    const auto granularity = r.attribute<std::string_view>(attribute);
    if (granularity == "NONE") {
      require(!past || past.dtype() == dtype_, "the cache has the type ", past ? past.dtype() : dtype_, ", but ",
              attribute, " is NONE");
      return;
    }
    const auto bits = r.attribute_or<int64_t>("kv_cache_bit_width", 8);
    require(scale && (bits == 4 || bits == 8), attribute, " needs a scale, and a kv_cache_bit_width of 4 or 8");
    has_halves_ = bits == 4;
    stored_ = past ? past.dtype() : has_halves_ ? DType::uint8 : DType::int8;
    require(has_halves_ ? stored_ == DType::uint8 : stored_ == DType::int8 || stored_ == DType::float8e4m3fn,
            "a cache of ", stored_, " cannot hold codes of ", bits, " bits");
    const Value channels = concat({axis_size(added, 1), ints({1}), axis_size(added, 3)});
    scale_ = granularity == "PER_TENSOR" ? single(scale, "the cache's scale") : reshape(scale, channels);
  }

  /// Codes of 4 bits are stored plus 8, and the first of two in the low half.
  Value encode(Value x) const {
    if (!scale_) return x;
    const Value steps = cast(x, DType::float32) / scale_;
    if (!has_halves_) return quantize(steps, stored_);
    const Value codes = cast(quantize(steps, DType::int4), DType::float32) + 8;
    const Value pairs = reshape(codes, concat({shape_of(x, 0, 3), axis_size(x, 3) / 2, ints({2})}));
    return cast(emit("MatMul", {pairs, constant(DType::float32, {2}, Floats{1, 16})}), DType::uint8);
  }

  Value decode(Value stored) const {
    if (!scale_) return stored;
    return (has_halves_ ? cast(unpack_codes(stored, 4), DType::float32) - 8 : cast(stored, DType::float32)) * scale_;
  }

 private:
  static Value quantize(Value steps, DType dtype) {
    return emit("QuantizeLinear", {steps, scalar(DType::float32, 1)}, {{"output_dtype", dtype}});
  }

  DType dtype_;
  DType stored_ = DType::undefined;
  bool has_halves_ = false;
  Value scale_;
};

bool has_full_cache(const Rule& r) {
  const bool is_plain = r.input(past_key) && !r.input(query_lengths) && !r.attribute<bool>("sliding_window_cache");
  return is_plain && r.option<bool>("full_caches");
}

/// Where the tokens of each sequence are in the cache. Positions are [batch, count], and lengths [batch, 1].
class CacheRows {
 public:
  CacheRows(const Rule& r, Value q, Value k)
      : window_(r.attribute<int64_t>("local_window_size")), is_full_(has_full_cache(r)) {
    const auto per_sequence = [&](Value x) {
      return reshape(cast(x, DType::int64), concat({axis_size(q, 0), ints({1})}));
    };
    lengths_ = per_sequence(r.input(last_positions)) + 1;
    const auto count_of = [&](Value x) {
      return r.input(query_lengths) ? per_sequence(r.input(query_lengths)) : least(axis_size(x, 2), lengths_);
    };
    // Padding takes the last position, from which some key can be seen.
    queries_ = is_full_ ? lengths_ + (iota(axis_size(q, 2)) - axis_size(q, 2))
                        : least(lengths_ - count_of(q) + iota(axis_size(q, 2)), lengths_ - 1);
    past_lengths_ = lengths_ - count_of(k);

    const Value past = r.input(past_key);
    const Value total = as_vector(cast(single(r.input(total_length), "total_sequence_length"), DType::int64));
    slides_ = r.attribute<bool>("sliding_window_cache");
    if (!slides_) {
      capacity_ = past ? greatest(total, axis_size(past, 2)) : total;
      seen_ = total;
      keys_ = unsqueeze(iota(total), {0});
      return;
    }
    require(past && window_ > 0 && (!dim_of(past, 2).known() || past.size(2) >= window_),
            "sliding_window_cache needs a local_window_size, and a past that holds so many tokens");
    capacity_ = axis_size(past, 2);
    const Value old_keys = first_kept(past_lengths_) + iota(capacity_);
    keys_ = concat({where(old_keys < past_lengths_, old_keys, lengths_), past_lengths_ + iota(axis_size(k, 2))}, 1);
  }

  Value query_positions() const { return queries_; }

  /// [batch, 1, queries, keys]
  Value visible(bool is_causal) const {
    const Value keys = unsqueeze(keys_, {1, 2});
    if (!is_causal) return keys < unsqueeze(lengths_, {1, 2});
    const Value queries = unsqueeze(queries_, {1, 3});
    return window_ > 0 ? emit("And", {keys <= queries, keys > queries - ints({window_})}) : keys <= queries;
  }

  /// The columns of a bias, which has one for each position, for the keys that are seen.
  Value columns_of(Value bias) const {
    if (!slides_) return slice(bias, 3, ints({0}), seen_);
    const Value rows = concat({axis_size(keys_, 0), shape_of(bias, 1, 3), ints({1})});
    const Value columns = expand(unsqueeze(least(keys_, axis_size(bias, 3) - 1), {1, 2}), rows);
    return emit("GatherElements", {expand(bias, rows), columns}, {{"axis", 3}});
  }

  /// Gives the keys or values that are seen, and the next cache.
  std::pair<Value, Value> append(Value past, Value added) const {
    expect_dims(past, "the past", {added.dim(0), added.dim(1), Dim(), added.dim(3)});
    if (is_full_) {
      const Value all = concat({past, added}, 2);
      return {all, all};
    }
    // A file may leave the heads' size free, and then whoever makes an empty past cannot know it.
    if (past && !dim_of(past, 3).known()) past = reshape(past, concat({shape_of(past, 0, 3), axis_size(added, 3)}));
    if (slides_) {
      const Value all = concat({past, added}, 2);
      const Value kept = least(first_kept(lengths_) + iota(capacity_), lengths_ - 1);
      const Value rows =
          where(kept < past_lengths_, kept - first_kept(past_lengths_), kept - past_lengths_ + capacity_);
      return {all, emit("GatherElements", {all, expand(unsqueeze(rows, {1, 3}), shape_of(past))}, {{"axis", 2}})};
    }
    const auto with_room = [&](Value x) {
      return emit("Pad", {x, concat({ints({0}), capacity_ - axis_size(x, 2)}), Value(), ints({2})});
    };
    const Value present = past
                              ? emit("TensorScatter", {with_room(past), added, as_vector(past_lengths_)}, {{"axis", 2}})
                              : with_room(added);
    return {slice(present, 2, ints({0}), seen_), present};
  }

 private:
  /// The position in a sliding cache's first row. A full cache drops as many tokens as the window can spare.
  Value first_kept(Value length) const {
    const Value spare = capacity_ - ints({window_ - 1});
    return (greatest(length - capacity_, ints({0})) + spare - 1) / spare * spare;
  }

  int64_t window_;
  bool is_full_;
  bool slides_ = false;
  Value lengths_;
  Value past_lengths_;
  Value capacity_;
  Value seen_;
  Value queries_;
  Value keys_;
};

Value normalize_heads(const Rule& r, Value x, Value gain, const char* epsilon) {
  if (!gain) return x;
  expect_dims(gain, "the weight of a head's normalization", {x.dim(3)});
  return emit("RMSNormalization", {x, gain},
              {{"epsilon", r.attribute_or(epsilon, r.attribute<double>("qk_norm_epsilon"))}});
}

/// A prompt without a past counts on from the very first of position_ids, and ignores the others.
Value listed_positions(const Rule& r, Value q) {
  const Value listed = slice(r.input(given_positions), 1, ints({0}), axis_size(q, 2));
  if (r.input(query_lengths)) return listed;
  const Value is_prompt = equal(as_scalar(cast(r.input(total_length), DType::int64)), axis_size(q, 2));
  return where(is_prompt, slice(as_vector(listed), 0, 0, 1) + iota(axis_size(q, 2)), listed);
}

/// Over a full cache, causality needs no mask, which would have to be planned again for each token. False if the op
/// that can do without has no kernel for this case.
Value attend_without_mask(const Rule& r, const Attending& attending) {
  const bool is_plain = attending.softcap == 0 && !attending.sinks && !attending.shows_scores && !r.input(score_bias) &&
                        r.attribute<bool>("causal") && r.attribute<int64_t>("local_window_size") == -1;
  const Value q = attending.q;
  const bool has_kernel = !r.training() && r.device() == "cpu" && q.dtype() == DType::float32;
  if (!has_full_cache(r) || !is_plain || !has_kernel || !q.dim(3).known()) return {};
  const double scale = attending.scale != 0 ? attending.scale : 1 / std::sqrt(std::max<int64_t>(q.size(3), 1));
  const int64_t groups = r.attribute<int64_t>("num_heads") / r.attribute<int64_t>("kv_num_heads");
  const Attributes attributes = {
      {"scale", scale}, {"groups", groups}, {"is_causal", 1}, {"queries_are_last", 1}, {"y_perm", Ints{0, 2, 1, 3}}};
  return merge_axes(emit("ai.tenon.GroupedAttention", {q, attending.k, attending.v}, attributes), 2);
}

Values group_query_attention(Rule& r) {
  auto [q, k, v] = group_query_operands(r);
  require(!r.input(past_key) == !r.input(past_value), "past_key and past_value must be given together");
  const bool is_causal = r.attribute<bool>("causal");
  require(is_causal || r.attribute<int64_t>("local_window_size") == -1, "local_window_size needs causal");
  const auto shown = r.attribute<int>("qk_output");
  require(shown >= 0 && shown <= 2 && (shown > 0 || !r.output(3)), "qk_output is ", shown,
          ", but output_qk needs 1 or 2");
  const CacheRows rows(r, q, k);

  q = normalize_heads(r, q, r.input(query_gain), "q_norm_epsilon");
  k = normalize_heads(r, k, r.input(key_gain), "k_norm_epsilon");
  if (r.attribute<bool>("do_rotary")) {
    require(r.input(cos_table) && r.input(sin_table), "do_rotary needs cos_cache and sin_cache");
    const Value positions = r.input(given_positions) ? listed_positions(r, q) : rows.query_positions();
    for (Value* x : {&q, &k}) {
      const Value own = slice(positions, 1, ints({0}), axis_size(*x, 2));
      *x = rotate_heads(*x, r.input(cos_table), r.input(sin_table), own, r.attribute<bool>("rotary_interleaved"));
    }
  }

  const CacheCoding key_coding(r, "k_quant_type", r.input(past_key), r.input(key_scale), k);
  const CacheCoding value_coding(r, "v_quant_type", r.input(past_value), r.input(value_scale), v);
  const auto [keys, present_keys] = rows.append(r.input(past_key), key_coding.encode(k));
  const auto [values, present_values] = rows.append(r.input(past_value), value_coding.encode(v));

  Attending attending(r, q, key_coding.decode(keys), value_coding.decode(values));
  attending.softcap = r.attribute<double>("softcap");
  expect_dims(r.input(head_sinks), "head_sink", {q.dim(1)});
  attending.sinks = r.input(head_sinks);
  if (!attending.sinks && r.attribute<int64_t>("smooth_softmax") == 1)
    attending.sinks = constant(q.dtype(), {1}, Floats{0});
  attending.shows_scores = static_cast<bool>(r.output(3));
  if (const Value y = attend_without_mask(r, attending)) return {cast(y, q.dtype()), present_keys, present_values};

  const Value visible = rows.visible(is_causal);
  attending.hide(visible, -INFINITY);
  expect_dims(r.input(score_bias), "attention_bias", {Dim(), Dim(), q.dim(2), Dim()});
  if (r.input(score_bias)) attending.add_bias(rows.columns_of(r.input(score_bias)));
  const Attending::Result result = attending.run();
  Values results{cast(result.y, q.dtype()), present_keys, present_values};
  if (r.output(3)) results.push_back(cast(shown == 1 ? where(visible, result.scores, 0) : result.weights, q.dtype()));
  return results;
}

}  // namespace

TENON_OPS(pack) {
  // The user's promise that no sequence is padded, and that a past has no spare rows. The present is then a Concat,
  // which a session with state does in place.
  pack.option({"full_caches", 0});

  constexpr TypeSet cache_types = floats | byte_types | DType::float8e4m3fn;
  const std::initializer_list<const char*> granularities = {"NONE", "PER_TENSOR", "PER_CHANNEL"};
  microsoft_op(pack, "GroupQueryAttention", "Causal attention with shared key heads, rotary positions and a cache.")
      .type("T", floats)
      .input("query", "T")
      .input("key", "T", param::optional)
      .input("value", "T", param::optional)
      .input("past_key", cache_types, param::optional)
      .input("past_value", cache_types, param::optional)
      .input("seqlens_k", DType::int32)
      .input("total_sequence_length", DType::int32)
      .input("cos_cache", "T", param::optional | param::setting)
      .input("sin_cache", "T", param::optional | param::setting)
      .input("position_ids", DType::int64, param::optional)
      .input("attention_bias", "T", param::optional)
      .input("head_sink", "T", param::optional)
      .input("k_scale", DType::float32, param::optional | param::setting)
      .input("v_scale", DType::float32, param::optional | param::setting)
      .input("q_norm_weight", "T", param::optional)
      .input("k_norm_weight", "T", param::optional)
      .input("query_seqlens", DType::int32, param::optional)
      .output("output", "T")
      .output("present_key", cache_types, param::optional)
      .output("present_value", cache_types, param::optional)
      .output("output_qk", "T", param::optional)
      .required<int64_t>("num_heads")
      .required<int64_t>("kv_num_heads")
      .optional<float>("scale")
      .attribute("softcap", 0.0F)
      .attribute("causal", 1)
      .attribute("local_window_size", -1)
      .attribute("sliding_window_cache", 0)
      .attribute("do_rotary", 0)
      .attribute("rotary_interleaved", 0)
      .attribute("smooth_softmax", -1)
      .attribute("qk_output", 0)
      .attribute("qk_norm_epsilon", 1e-6F)
      .optional<float>("q_norm_epsilon")
      .optional<float>("k_norm_epsilon")
      .choice("k_quant_type", granularities)
      .choice("v_quant_type", granularities)
      .optional<int64_t>("kv_cache_bit_width")
      .expansion(group_query_attention)
      .example(
          "[1, 3, 16], [1, 3, 8], [1, 3, 8], [1, 2, 2, 4], [1, 2, 2, 4], int32[1]{4}, int32[]{5} "
          "<num_heads = 4, kv_num_heads = 2>");
}

}  // namespace tenon
