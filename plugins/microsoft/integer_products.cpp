#include "plugins/microsoft/integer_products.hpp"

namespace tenon {
namespace {

Value with_bias(const Quantized& a, const Quantized& b, Value bias) {
  expect_per_column(b, "b");
  expect_dims(bias, "bias", {dim_of(b.codes, -1)});
  return cast(plus(scaled_product(a, b), bias), b.scale.dtype());
}

Values dynamic_quantize_matmul(Rule& r) {
  const Values a = emit(3, "DynamicQuantizeLinear", {r.input(0)});
  return with_bias({a[0], a[1], a[2]}, {r.input(1), r.input(2), r.input(3)}, r.input(4));
}

Values matmul_integer_to_float(Rule& r) {
  return with_bias({r.input(0), r.input(2), r.input(4)}, {r.input(1), r.input(3), r.input(5)}, r.input(6));
}

/// C counts in the steps of the product.
Values quantized_gemm(Rule& r) {
  const auto operand = [&](int i, const char* name, const char* flag) {
    expect_dims(r.input(i), name, unknown_dims(2));
    return r.attribute<bool>(flag) ? transpose(r.input(i), {1, 0}) : r.input(i);
  };
  const Value a_scale = single(r.input(1), "a_scale") * r.attribute<double>("alpha");
  const Quantized a{operand(0, "A", "transA"), a_scale, single(r.input(2), "a_zero_point")};
  const Quantized b{operand(3, "B", "transB"), r.input(4), r.input(5)};
  expect_per_column(b, "b");
  const Value product = scaled_product(a, b);
  const Value y = r.input(6) ? product + cast(r.input(6), DType::float32) * (a.scale * b.scale) : product;
  if (product.has_rank()) expect_dims(y, "the sum with C", product.dims());
  if (!r.input(7)) return y;
  return emit("QuantizeLinear", {y, single(r.input(7), "y_scale"), single(r.input(8), "y_zero_point")});
}

/// The weights are [directions, inputs, gates]. The recurrence runs in floats, so nothing else is quantized.
Values dynamic_quantize_lstm(Rule& r) {
  Values inputs = r.inputs();
  for (const int i : {1, 2}) {
    const Value codes = r.input(i);
    const std::string_view name = i == 1 ? "W" : "R";
    expect_dims(codes, name, unknown_dims(3));
    const auto parameter = [&](int position, const char* kind) {
      const Value given = r.input(position);
      const Dims full{dim_of(codes, 0), dim_of(codes, 2)};
      expect_dims(given, text(name, kind), given.rank() == 1 ? full.slice(0, 1) : full);
      return cast(unsqueeze(given, given.rank() == 1 ? Ints{1, 2} : Ints{2}), inputs[0].dtype());
    };
    const Value levels = cast(transpose(codes, {0, 2, 1}), inputs[0].dtype());
    inputs[i] = (levels - parameter(7 + 2 * i, "_zero_point")) * parameter(6 + 2 * i, "_scale");
  }
  inputs.resize(8);
  return emit(3, "LSTM", inputs, r.attributes());
}

}  // namespace

void expect_per_column(const Quantized& matrix, std::string_view name) {
  const Dim columns = dim_of(matrix.codes, -1);
  for (const Value parameter : {matrix.scale, matrix.zero_point}) {
    if (!parameter || !parameter.has_rank() || parameter.rank() == 0) continue;
    const bool is_row = parameter.rank() == 1 || !differs(parameter.dim(-2), 1);
    require(is_row && (!differs(parameter.dim(-1), 1) || !differs(parameter.dim(-1), columns)), name,
            parameter == matrix.scale ? "_scale" : "_zero_point", " has the shape ", parameter.dims(),
            ", but one element is expected, or one for each of the ", columns, " columns");
  }
}

Value scaled_product(const Quantized& a, const Quantized& b) {
  const Value b_scale = widened(b.scale);
  const Value sums = emit("MatMulInteger", {a.codes, b.codes, a.zero_point, b.zero_point});
  return cast(sums, b_scale.dtype()) * (cast(a.scale, b_scale.dtype()) * b_scale);
}

TENON_OPS(pack) {
  microsoft_op(pack, "DynamicQuantizeMatMul", "The product of DynamicQuantizeLinear(A) and a quantized B, plus a bias.")
      .traits(trait::surrogate_gradient)
      .type("T2", byte_types)
      .input("A", DType::float32)
      .input("B", "T2")
      .input("b_scale", DType::float32, param::setting)
      .input("b_zero_point", "T2", param::optional)
      .input("bias", DType::float32, param::optional)
      .output("Y", DType::float32)
      .expansion(dynamic_quantize_matmul)
      .example("[5, 37], int8[37, 19] in -99..99, [19] in 0.01..0.02, _, [19]");

  microsoft_op(pack, "MatMulIntegerToFloat", "MatMulInteger times both scales, plus a bias.")
      .traits(trait::surrogate_gradient)
      .type("T1", byte_types)
      .type("T2", byte_types)
      .type("T3", floats)
      .input("A", "T1")
      .input("B", "T2")
      .input("a_scale", "T3", param::setting)
      .input("b_scale", "T3", param::setting)
      .input("a_zero_point", "T1", param::optional)
      .input("b_zero_point", "T2", param::optional)
      .input("bias", "T3", param::optional)
      .output("Y", "T3")
      .expansion(matmul_integer_to_float)
      .example("uint8[5, 37] in 0..99, int8[37, 19] in -99..99, []{0.01}, [19] in 0.01..0.02");

  microsoft_op(pack, "QGemm", "Gemm of quantized matrices; quantized again if there is a y_scale.")
      .traits(trait::surrogate_gradient)
      .type("TA", byte_types)
      .type("TB", byte_types)
      .input("A", "TA")
      .input("a_scale", DType::float32, param::setting)
      .input("a_zero_point", "TA")
      .input("B", "TB")
      .input("b_scale", DType::float32, param::setting)
      .input("b_zero_point", "TB")
      .input("C", DType::int32, param::optional)
      .input("y_scale", DType::float32, param::optional | param::setting)
      .input("y_zero_point", byte_types, param::optional)
      .output("Y", byte_types | DType::float32)
      .attribute("alpha", 1.0F)
      .attribute("transA", 0)
      .attribute("transB", 0)
      .expansion(quantized_gemm)
      .example("uint8[5, 37] in 0..99, []{0.01}, uint8[]{3}, int8[37, 19] in -99..99, []{0.02}, int8[]{0}");

  microsoft_op(pack, "DynamicQuantizeLSTM", "LSTM with quantized, transposed weights.")
      .type("T", floats)
      .type("T2", byte_types)
      .input("X", "T")
      .input("W", "T2")
      .input("R", "T2")
      .input("B", "T", param::optional)
      .input("sequence_lens", DType::int32, param::optional)
      .input("initial_h", "T", param::optional)
      .input("initial_c", "T", param::optional)
      .input("P", "T", param::optional)
      .input("W_scale", "T", param::setting)
      .input("W_zero_point", "T2")
      .input("R_scale", "T", param::setting)
      .input("R_zero_point", "T2")
      .output("Y", "T", param::optional)
      .output("Y_h", "T", param::optional)
      .output("Y_c", "T", param::optional)
      .optional<Strings>("activations")
      .optional<Floats>("activation_alpha")
      .optional<Floats>("activation_beta")
      .optional<float>("clip")
      .choice("direction", {"forward", "reverse", "bidirectional"})
      .optional<int64_t>("hidden_size")
      .attribute("input_forget", 0)
      .expansion(dynamic_quantize_lstm)
      .example(
          "[3, 2, 5], int8[1, 5, 12] in -9..9, int8[1, 3, 12] in -9..9, _, _, _, _, _, [1]{0.1}, int8[1]{0}, [1]{0.1}, "
          "int8[1]{0} -> 3 <hidden_size = 3>");
}

}  // namespace tenon
