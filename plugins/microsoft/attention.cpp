// Attention with a head of keys and values for each head of queries, with and without the projections before it.
#include <array>
#include <cmath>

#include "plugins/microsoft/heads.hpp"
#include "plugins/microsoft/integer_products.hpp"

namespace tenon {
namespace {

/// The keys or the values of all tokens so far.
struct History {
  Value seen;
  /// The same, or the whole buffer that holds them.
  Value present;
};

/// With `past_length`, the past is a buffer that is filled so far.
History extend_history(Value past, Value added, Value past_length) {
  if (!past) return {added, added};
  expect_dims(past, "the past", {added.dim(0), added.dim(1), Dim(), added.dim(3)});
  if (!past_length) return {concat({past, added}, 2), concat({past, added}, 2)};
  const Value start = as_vector(cast(past_length, DType::int64));
  const Value buffer = emit("TensorScatter", {past, added, expand(start, axis_size(past, 0))}, {{"axis", 2}});
  return {slice(buffer, 2, ints({0}), start + axis_size(added, 2)), buffer};
}

/// Which keys each query may see, by any of the forms of mask_index and key_padding_mask.
Value visible_keys(Value mask, Value q, Value k) {
  const Value batch = axis_size(q, 0);
  const Value keys = axis_size(k, 2);
  if (mask.rank() == 1) {
    // The ends of the sequences. Exactly twice as many numbers go on with their starts.
    const Dim count = mask.dim(0);
    require(!differs(count, q.dim(0)) || !differs(count, q.dim(0) * 2) || !differs(count, q.dim(0) * 3 + 2),
            "the mask has ", count, " numbers for a batch of ", q.dim(0));
    const Value bounds = cast(mask, DType::int64);
    const Value ends = reshape(slice(bounds, 0, ints({0}), batch), batch);
    const Value before_end = iota(keys) < along_axis(ends, 3);
    if (count == q.dim(0)) return before_end;
    const Value starts = slice(concat({bounds, ends}), 0, batch, batch * 2);
    return emit("And", {before_end, iota(keys) >= along_axis(where(equal(shape_of(mask), batch * 2), starts, 0), 3)});
  }
  require(mask.rank() >= 2 && mask.rank() <= 4, "the mask has the shape ", mask.dims(),
          ", but rank 1 to 4 is expected");
  if (mask.rank() == 4) return slice(slice(mask, 2, keys - axis_size(q, 2), keys), 3, ints({0}), keys) > 0;
  return unsqueeze(mask, mask.rank() == 2 ? Ints{1, 2} : Ints{1}) > 0;
}

/// The queries are the last of the tokens if there is a past.
Attending masked_attention(const Rule& r, Value q, Value k, Value v, Value mask, Value bias, bool has_past) {
  Attending attending(r, q, k, v);
  if (mask) attending.hide(visible_keys(mask, q, k), r.attribute<double>("mask_filter_value"));
  expect_dims(bias, "attention_bias", {Dim(), Dim(), q.dim(2), k.dim(2)});
  attending.add_bias(bias);
  if (!r.attribute<bool>("unidirectional")) return attending;
  attending.is_causal = !has_past;
  const Value last_seen = iota(axis_size(q, 2)) + (axis_size(k, 2) - axis_size(q, 2));
  if (has_past) attending.hide(iota(axis_size(k, 2)) <= unsqueeze(last_seen, {1}), -INFINITY);
  return attending;
}

/// As in GPT-NeoX: channel i pairs with channel i + pairs, at the angle position / 10000^(i / pairs).
Value rotate_by_position(const Rule& r, Value x, Value first_position) {
  const auto rotated = r.attribute_or<int64_t>("rotary_embedding_dim", 0);
  const Value pairs = (rotated > 0 ? ints({rotated}) : axis_size(x, 3)) / 2;
  const Value exponents = cast(iota(pairs), DType::float64) / cast(pairs, DType::float64);
  const Value positions = cast(iota(axis_size(x, 2)) + first_position, DType::float64);
  const Value angles = unsqueeze(positions, {1}) / emit("Pow", {scalar(DType::float64, 10000), exponents});
  const Value rows = expand(iota(axis_size(x, 2)), concat({axis_size(x, 0), axis_size(x, 2)}));
  return rotate_heads(x, cast(emit("Cos", {angles}), x.dtype()), cast(emit("Sin", {angles}), x.dtype()), rows, false);
}

/// The optional inputs of Attention and QAttention.
struct SelfAttentionInputs {
  Value mask;
  Value past;
  Value bias;
  Value past_length;
};

/// `project(begin, end)` gives the input's product with some columns of the weights, plus their bias.
Values self_attention(const Rule& r, const SelfAttentionInputs& given, DType dtype,
                      const std::function<Value(Value, Value)>& project) {
  const Value weights = r.input(1);
  expect_dims(r.input(0), "input", unknown_dims(3));
  expect_dims(weights, "weights", {dim_of(r.input(0), 2), Dim()});
  const Dim columns = dim_of(weights, 1);
  expect_dims(r.input(2), "bias", {columns});
  Values bounds{ints({0}), axis_size(weights, 1) / 3, axis_size(weights, 1) / 3 * 2, axis_size(weights, 1)};
  if (const Ints sizes = r.attribute_or("qkv_hidden_sizes", Ints()); !sizes.empty()) {
    require(
        sizes.size() == 3 && sizes[0] > 0 && sizes[0] == sizes[1] && !differs(Dim(sizes[0]) * 2 + sizes[2], columns),
        "qkv_hidden_sizes is ", sizes, ", but three sizes are expected, the first two equal, that add up to ", columns);
    bounds[1] = ints({sizes[0]});
    bounds[2] = ints({2 * sizes[0]});
  } else {
    require(!columns.known() || columns.raw() % 3 == 0, "weights has ", columns,
            " columns, which are not three equal parts");
  }
  std::array<Value, 3> parts;
  for (int i = 0; i < 3; ++i)
    parts[i] = split_heads(project(bounds[i], bounds[i + 1]), positive_attribute(r, "num_heads"));
  auto [q, k, v] = parts;

  const bool shares_buffer = r.attribute<bool>("past_present_share_buffer");
  require(!shares_buffer || (given.past && given.past_length),
          "past_present_share_buffer needs past and past_sequence_length");
  const Value past_length = shares_buffer ? given.past_length : Value();
  expect_dims(given.past, "past", {2, Dim(), Dim(), Dim(), Dim()});
  if (r.attribute<bool>("do_rotary")) {
    const Value first = shares_buffer ? cast(past_length, DType::int64)
                        : given.past  ? axis_size(given.past, 3)
                                      : ints({0});
    q = rotate_by_position(r, q, first);
    k = rotate_by_position(r, k, first);
  }
  const auto past = [&](int i) {
    return given.past ? cast(gather(given.past, scalar(DType::int64, i)), parts[0].dtype()) : Value();
  };
  const History keys = extend_history(past(0), k, past_length);
  const History values = extend_history(past(1), v, past_length);
  Values results =
      cast(masked_attention(r, q, keys.seen, values.seen, given.mask, given.bias, !!given.past).run().y, dtype);
  if (r.output(1))
    results.push_back(cast(concat({unsqueeze(keys.present, {0}), unsqueeze(values.present, {0})}), dtype));
  return results;
}

Values float_attention(Rule& r) {
  return self_attention(
      r, {r.input(3), r.input(4), r.input(5), r.input(6)}, r.input(0).dtype(), [&](Value begin, Value end) {
        const Value y = emit("MatMul", {widened(r.input(0)), widened(slice(r.input(1), 1, begin, end))});
        return r.input(2) ? plus(y, slice(r.input(2), 0, begin, end)) : y;
      });
}

Values quantized_attention(Rule& r) {
  const Quantized x{r.input(0), single(r.input(3), "input_scale"), single(r.input(6), "input_zero_point")};
  const Quantized weights{r.input(1), r.input(4), r.input(7)};
  expect_per_column(weights, "weight");
  return self_attention(r, {.mask = r.input(5), .past = r.input(8)}, r.input(2).dtype(), [&](Value begin, Value end) {
    const auto part = [&](Value parameter) {
      return parameter ? slice(expand(parameter, axis_size(weights.codes, 1)), 0, begin, end) : parameter;
    };
    const Value y =
        scaled_product(x, {slice(weights.codes, 1, begin, end), part(weights.scale), part(weights.zero_point)});
    return plus(y, slice(r.input(2), 0, begin, end));
  });
}

/// Queries, keys and values from any of the ways in which MultiHeadAttention takes them.
std::array<Value, 3> multi_head_operands(const Rule& r) {
  const int64_t heads = positive_attribute(r, "num_heads");
  std::array<Value, 3> parts{r.input(0), r.input(1), r.input(2)};
  if (const int first = parts[0].rank() == 5 ? 0 : parts[1] && parts[1].rank() == 5 ? 1 : 3; first < 3) {
    const Value packed = parts[first];
    expect_dims(packed, first == 0 ? "query" : "key", {Dim(), Dim(), heads, 3 - first, Dim()});
    require(!parts[first + 1] && !parts[2], "a packed input is followed by one that it already holds");
    for (int i = first; i < 3; ++i) parts[i] = merge_axes(gather(packed, scalar(DType::int64, i - first), 3), 2);
  }
  require(parts[1] && parts[2], "key and value are missing, and are not packed into another input");
  // Keys and values that come with their heads have had their bias.
  const bool have_heads = parts[1].rank() == 4;
  if (const Value bias = r.input(3)) {
    const Value width = axis_size(parts[0], 2);
    expect_dims(bias, "bias", {parts[0].dim(2) * 2 + (have_heads ? parts[2].dim(3) * heads : parts[2].dim(2))});
    for (int i = 0; i < (have_heads ? 1 : 3); ++i)
      parts[i] = parts[i] + slice(bias, 0, width * i, i < 2 ? width * (i + 1) : shape_of(bias));
  }
  for (int i = 0; i < (have_heads ? 1 : 3); ++i) parts[i] = split_heads(parts[i], heads);
  expect_dims(parts[1], "key", {parts[0].dim(0), heads, Dim(), parts[0].dim(3)});
  return parts;
}

/// Each token of each beam's past comes from the beam that `sources` [batch, beams, length] names.
Value follow_beams(Value past, Value sources) {
  expect_dims(sources, "cache_indirection", {Dim(), Dim(), dim_of(past, 2)});
  const Value shape = concat({shape_of(sources, 0, 2), shape_of(past, 1)});
  const Value indices = expand(unsqueeze(sources, {2, 4}), shape);
  return reshape(emit("GatherElements", {reshape(past, shape), indices}, {{"axis", 1}}), shape_of(past));
}

Values multi_head_attention(Rule& r) {
  const auto [q, k, v] = multi_head_operands(r);
  const Value past_length = r.input(8);
  const Value sources = r.input(9);
  require(!r.input(6) == !r.input(7), "past_key and past_value must be given together");
  require(!sources || (past_length && r.input(6)), "cache_indirection needs a past and past_sequence_length");
  const auto history = [&](Value past, Value added) {
    History found = extend_history(past, added, past_length);
    if (sources) found.seen = extend_history(follow_beams(past, sources), added, past_length).seen;
    return found;
  };
  const History keys = history(r.input(6), k);
  const History values = history(r.input(7), v);
  Attending attending = masked_attention(r, q, keys.seen, values.seen, r.input(4), r.input(5), !!r.input(6));
  attending.shows_scores = static_cast<bool>(r.output(3));
  const Attending::Result result = attending.run();
  return {cast(result.y, q.dtype()), keys.present, values.present,
          result.scores ? cast(result.scores, q.dtype()) : Value()};
}

Op attention_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc)
      .type("T", floats)
      .required<int64_t>("num_heads")
      .attribute("unidirectional", 0)
      .attribute("mask_filter_value", -10000.0F)
      .optional<float>("scale")
      .output("output", "T");
}

Op self_attention_schema(const Pack& pack, const char* name, const char* doc) {
  return attention_schema(pack, name, doc)
      .attribute("do_rotary", 0)
      .attribute("past_present_share_buffer", 0)
      .output("present", "T", param::optional);
}

}  // namespace

TENON_OPS(pack) {
  self_attention_schema(pack, "Attention", "Self-attention, with the projections of the queries, keys and values.")
      .traits(trait::safe_in_bf16)
      .input("input", "T")
      .input("weights", "T")
      .input("bias", "T", param::optional)
      .input("mask_index", DType::int32, param::optional)
      .input("past", "T", param::optional)
      .input("attention_bias", "T", param::optional)
      .input("past_sequence_length", DType::int32, param::optional)
      .optional<Ints>("qkv_hidden_sizes")
      .optional<int64_t>("rotary_embedding_dim")
      .expansion(float_attention)
      .example("[2, 5, 6], [6, 24], [24], int32[2]{5, 3} <num_heads = 2>");

  self_attention_schema(pack, "QAttention", "Attention whose projections are products of 8-bit integers.")
      .traits(trait::surrogate_gradient)
      .type("T1", byte_types)
      .type("T2", byte_types)
      .input("input", "T1")
      .input("weight", "T2")
      .input("bias", "T")
      .input("input_scale", "T", param::setting)
      .input("weight_scale", "T", param::setting)
      .input("mask_index", DType::int32, param::optional)
      .input("input_zero_point", "T1", param::optional)
      .input("weight_zero_point", "T2", param::optional)
      .input("past", "T", param::optional)
      .expansion(quantized_attention)
      .example("uint8[2, 5, 6] in 0..9, int8[6, 24] in -9..9, [24], []{0.1}, []{0.1} <num_heads = 2>");

  attention_schema(pack, "MultiHeadAttention", "Attention of queries, keys and values that are already projected.")
      .input("query", "T")
      .input("key", "T", param::optional)
      .input("value", "T", param::optional)
      .input("bias", "T", param::optional)
      .input("key_padding_mask", DType::int32, param::optional)
      .input("attention_bias", "T", param::optional)
      .input("past_key", "T", param::optional)
      .input("past_value", "T", param::optional)
      .input("past_sequence_length", DType::int32, param::optional)
      .input("cache_indirection", DType::int32, param::optional)
      .output("present_key", "T", param::optional)
      .output("present_value", "T", param::optional)
      .output("qk", "T", param::optional)
      .expansion(multi_head_attention)
      .example("[2, 5, 8], [2, 7, 8], [2, 7, 6], [22] <num_heads = 2>");
}

}  // namespace tenon
