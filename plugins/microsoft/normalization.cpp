// Layer normalization, with the additions and the lookups before it.
#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

constexpr float bert_epsilon = 1e-12F;

/// Over the axes from `axis` on.
Value row_mean(Value x, int64_t axis) {
  Ints axes;
  for (int64_t i = axis < 0 ? axis : axis - x.rank(); i < 0; ++i) axes.push_back(i);
  return reduce("ReduceMean", x, axes, true);
}

Value inverse_root_mean_square(Value x, int64_t axis, double epsilon) {
  return emit("Reciprocal", {emit("Sqrt", {row_mean(x * x, axis) + epsilon})});
}

Value normalize_rows(const Rule& r, Value x, Value gamma, Value beta, bool centered) {
  expect_dims(gamma, "gamma", {dim_of(x, -1)});
  expect_dims(beta, "beta", {dim_of(x, -1)});
  const Attributes epsilon{{"epsilon", r.attribute<double>("epsilon")}};
  if (!centered) return emit("RMSNormalization", {x, widened(gamma)}, epsilon);
  return emit("LayerNormalization", {x, widened(gamma), widened(beta)}, epsilon);
}

Values skip_normalization(const Rule& r, Value beta, Value bias, bool centered) {
  const Value x = r.input(0);
  expect_dims(bias, "bias", {dim_of(x, -1)});
  // The bias comes first, so that the product before this node can take in both additions.
  const Value sum = plus(plus(widened(x), bias), r.input(1));
  if (x.has_rank() && sum.has_rank()) {
    require(!differs(sum.dims(), x.dims()) && !differs(r.input(1).dim(-1), x.dim(-1)), "skip has the shape ",
            r.input(1).dims(), ", but input has ", x.dims());
  }
  const Value y = normalize_rows(r, sum, r.input(2), beta, centered);
  Values results{cast(y, x.dtype()), Value(), Value(), cast(sum, x.dtype())};
  if (r.output(1) || r.output(2)) {
    const Value mean = centered ? row_mean(sum, -1) : zeros_like(row_mean(sum, -1));
    results[1] = mean;
    results[2] = inverse_root_mean_square(sum - mean, -1, r.attribute<double>("epsilon"));
  }
  return results;
}

Values simplified_normalization(Rule& r) {
  const Attributes attributes{{"axis", r.attribute<int64_t>("axis")}, {"epsilon", r.attribute<double>("epsilon")}};
  const Value y = emit("RMSNormalization", r.inputs(), attributes);
  if (!r.output(1)) return y;
  const Value gain =
      inverse_root_mean_square(widened(r.input(0)), r.attribute<int64_t>("axis"), r.attribute<double>("epsilon"));
  return {y, cast(gain, r.attribute<DType>("stash_type"))};
}

enum EmbedInput {
  word_ids,
  segment_ids,
  word_table,
  position_table,
  segment_table,
  gamma_input,
  beta_input,
  mask_input
};

/// `as_floats(i, x)` gives the numbers that x stands for, which is input i or some of its rows.
Values embed(const Rule& r, Value position_ids, const std::function<Value(int, Value)>& as_floats) {
  const Value ids = r.input(word_ids);
  expect_dims(ids, "input_ids", unknown_dims(2));
  require(!r.input(segment_ids) == !r.input(segment_table), "segment_ids and segment_embedding must be given together");
  const Dims width{Dim(), dim_of(r.input(word_table), -1)};
  const Dims tokens{dim_of(ids, 0), dim_of(ids, 1)};
  expect_dims(r.input(word_table), "word_embedding", width);
  expect_dims(r.input(position_table), "position_embedding", width);
  expect_dims(r.input(segment_table), "segment_embedding", width);
  expect_dims(r.input(segment_ids), "segment_ids", tokens);
  expect_dims(r.input(mask_input), "mask", tokens);
  const auto rows = [&](int table, Value indices) { return as_floats(table, gather(r.input(table), indices)); };
  Value sum = rows(word_table, ids) + rows(position_table, position_ids ? position_ids : iota(axis_size(ids, 1)));
  if (r.input(segment_ids)) sum = sum + rows(segment_table, r.input(segment_ids));
  const Value gamma = as_floats(gamma_input, r.input(gamma_input));
  const Value y = normalize_rows(r, sum, gamma, as_floats(beta_input, r.input(beta_input)), true);
  const Value mask = r.input(mask_input) ? r.input(mask_input) : zeros_like(ids);
  const Value lengths = reduce("ReduceSum", cast(equal(mask, scalar(DType::int32, 1)), DType::int32), {1});
  return {y, lengths, sum};
}

Values embed_floats(Rule& r) {
  const Values found = embed(r, r.input(8), [](int /*input*/, Value x) { return widened(x); });
  const DType dtype = r.input(word_table).dtype();
  return {cast(found[0], dtype), found[1], cast(found[2], dtype)};
}

/// The five quantized inputs have their scales and then their zero points after the mask, in the same order.
Values embed_codes(Rule& r) {
  return embed(r, Value(), [&](int input, Value codes) {
    const Value scale = r.input(input + 6);
    require(static_cast<bool>(scale), "segment_embedding has no scale");
    return emit("DequantizeLinear", {codes, single(scale, "a scale"), single(r.input(input + 11), "a zero point")});
  });
}

Op skip_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc)
      .type("T", floats)
      .input("input", "T")
      .input("skip", "T")
      .input("gamma", "T")
      .output("output", "T")
      .output("mean", floats, param::optional)
      .output("inv_std_var", floats, param::optional)
      .output("input_skip_bias_sum", "T", param::optional)
      .attribute("epsilon", bert_epsilon)
      .example("[2, 3, 19], [3, 19], [19], [19]");
}

Op embed_schema(const Pack& pack, const char* name, TypeSet tables, const char* doc) {
  return microsoft_op(pack, name, doc)
      .type("T", tables)
      .input("input_ids", DType::int32)
      .input("segment_ids", DType::int32, param::optional)
      .input("word_embedding", "T")
      .input("position_embedding", "T")
      .input("segment_embedding", "T", param::optional)
      .input("gamma", "T")
      .input("beta", "T")
      .input("mask", DType::int32, param::optional)
      .attribute("epsilon", bert_epsilon);
}

}  // namespace

TENON_OPS(pack) {
  skip_schema(pack, "SkipLayerNormalization", "LayerNormalization of input + skip + bias.")
      .input("beta", "T", param::optional)
      .input("bias", "T", param::optional)
      .expansion([](Rule& r) { return skip_normalization(r, r.input(3), r.input(4), true); });

  skip_schema(pack, "SkipSimplifiedLayerNormalization", "RMSNormalization of input + skip + bias.")
      .input("bias", "T", param::optional)
      .expansion([](Rule& r) { return skip_normalization(r, Value(), r.input(3), false); });

  pack.op("SimplifiedLayerNormalization", 1)
      .doc("ONNX Runtime's name for RMSNormalization.")
      .type("T", floats)
      .type("V", floats)
      .input("X", "T")
      .input("scale", "V")
      .output("Y", "V")
      .output("inv_std_var", floats, param::optional)
      .attribute("axis", -1)
      .attribute("epsilon", 1e-5F)
      .attribute("stash_type", DType::float32)
      .expansion(simplified_normalization)
      .example("[3, 19], [19]");

  embed_schema(pack, "EmbedLayerNormalization", floats,
               "LayerNormalization of the sum of word, position and segment embeddings; and the masks' lengths.")
      .input("position_ids", DType::int32, param::optional)
      .output("output", "T")
      .output("mask_index", DType::int32, param::optional)
      .output("embedding_sum", "T", param::optional)
      .optional<int64_t>("mask_index_type")
      .expansion(embed_floats)
      .example("int32[2, 3] in 0..6, _, [7, 19], [4, 19], _, [19], [19]");

  const Op quantized =
      embed_schema(pack, "QEmbedLayerNormalization", byte_types, "EmbedLayerNormalization of quantized tables.")
          .output("layernorm_out", DType::float32)
          .output("mask_index_out", DType::int32)
          .expansion(embed_codes)
          .example(
              "int32[2, 3] in 0..6, _, int8[7, 19] in -99..99, int8[4, 19] in -99..99, _, int8[19], "
              "int8[19], _, []{0.1}, []{0.2}, _, []{1}, []{1}, int8[], int8[], _, int8[], int8[]");
  for (const bool is_scale : {true, false}) {
    for (const std::string_view name : {"word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"}) {
      quantized.input(text(name, is_scale ? "_scale" : "_zero_point").c_str(),
                      is_scale ? Constraint(DType::float32) : "T",
                      param::setting | (name == "segment_embedding" ? param::optional : uint32_t{0}));
    }
  }
}

}  // namespace tenon
