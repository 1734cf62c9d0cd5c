// The QLinear ops: each dequantizes its operands, applies a float op, and quantizes the result. The quantized pack's
// rewrites find these triples, and keep them in bytes.
#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

/// Input i, which its scale and its zero point follow.
Value dequantized(const Rule& r, int i) {
  return emit("DequantizeLinear",
              {r.input(i), single(r.input(i + 1), "a scale"), single(r.input(i + 2), "a zero point")});
}

/// With the scale in input i, and the zero point after it.
Value quantized(const Rule& r, Value y, int i, DType dtype) {
  const Value zero_point = r.input(i + 1) ? single(r.input(i + 1), "a zero point") : scalar(dtype, 0);
  return emit("QuantizeLinear", {y, single(r.input(i), "a scale"), zero_point});
}

/// Applies f, which takes channels-first images, to images that the node may say are channels-last.
Value on_images(const Rule& r, Value x, const std::function<Value(Value)>& f) {
  if (!r.attribute<bool>("channels_last")) return f(x);
  require(x.rank() >= 3, "the input has the shape ", x.dims(),
          ", but needs a batch, channels and at least one more axis");
  return to_channels_last(f(to_channels_first(x, x.rank())), x.rank());
}

/// Before opset 13, all axes from `axis` on count as one.
Value softmax_of_opset(const Rule& r, Value x) {
  const Attributes axis{{"axis", r.attribute<int64_t>("axis")}};
  if (r.attribute<int64_t>("opset") >= 13) return emit("Softmax", {x}, axis);
  return reshape(emit("Softmax", {emit("Flatten", {x}, axis)}), shape_of(x));
}

Values qlinear_concat(Rule& r) {
  require(r.input_count() >= 5 && r.input_count() % 3 == 2, "it has ", r.input_count(),
          " inputs, but takes 2 and then 3 for each tensor");
  Values parts;
  for (int i = 2; i < r.input_count(); i += 3) parts.push_back(dequantized(r, i));
  return quantized(r, emit("Concat", parts, r.attributes()), 0, r.input(1).dtype());
}

Values qlinear_conv(Rule& r) {
  return on_images(r, r.input(0), [&](Value x) {
    Values inputs = r.inputs();
    inputs[0] = x;
    return emit("QLinearConv", inputs, r.attributes({"channels_last"}));
  });
}

Op with_parameters(const Op& op, std::string_view name) {
  return op.input(text(name, "_scale").c_str(), DType::float32, param::setting)
      .input(text(name, "_zero_point").c_str(), "T", param::optional);
}

Op with_operand(const Op& op, const char* name) { return with_parameters(op.input(name, "T"), name); }

Op qlinear_schema(const Pack& pack, const char* name) {
  const std::string doc = text(std::string_view(name).substr(7), " of quantized tensors, quantized again.");
  return microsoft_op(pack, name, doc.c_str()).traits(trait::surrogate_gradient).type("T", byte_types).output("Y", "T");
}

/// `attributes` are those of its example.
Op qlinear_unary(const Pack& pack, const char* name, std::string_view attributes, Value (*f)(const Rule&, Value)) {
  return with_parameters(with_operand(qlinear_schema(pack, name), "X"), "Y")
      .expansion([=](Rule& r) { return quantized(r, f(r, dequantized(r, 0)), 3, r.input(0).dtype()); })
      .example(text("uint8[2, 3, 4, 5] in 0..99, []{0.125}, uint8[]{50}, []{0.03}, uint8[]{9}", attributes).c_str());
}

void add_binary(const Pack& pack, const char* name, const char* op) {
  with_parameters(with_operand(with_operand(qlinear_schema(pack, name), "A"), "B"), "C")
      .expansion([=](Rule& r) {
        return quantized(r, emit(op, {dequantized(r, 0), dequantized(r, 3)}), 6, r.input(0).dtype());
      })
      .example("uint8[2, 19] in 0..99, []{0.125}, uint8[]{50}, uint8[19] in 0..99, []{0.25}, _, []{0.5}, uint8[]{9}");
}

/// The standard op has all that this one has, and the same default of the axis.
Op conversion_schema(const Pack& pack, const char* name) {
  return microsoft_op(pack, name, "The standard op, from before it took 16 and 4 bits.")
      .traits(trait::surrogate_gradient)
      .attribute("axis", 1)
      .expansion([=](Rule& r) { return emit(name, r.inputs(), r.attributes()); });
}

}  // namespace

TENON_OPS(pack) {
  constexpr TypeSet codes = byte_types | DType::int16 | DType::uint16 | DType::int4 | DType::uint4;
  conversion_schema(pack, "QuantizeLinear")
      .type("T", DType::float16 | DType::float32)
      .input("x", "T")
      .input("y_scale", "T", param::setting)
      .input("y_zero_point", codes, param::optional)
      .output("y", codes)
      .example("[2, 19], []{0.01}");

  conversion_schema(pack, "DequantizeLinear")
      .type("T1", codes | DType::int32)
      .type("T2", DType::float16 | DType::float32)
      .input("x", "T1")
      .input("x_scale", "T2", param::setting)
      .input("x_zero_point", "T1", param::optional)
      .output("y", "T2")
      .example("int8[2, 19] in -99..99, float32[] in 0.1..1");

  add_binary(pack, "QLinearAdd", "Add");
  add_binary(pack, "QLinearMul", "Mul");

  qlinear_unary(pack, "QLinearSigmoid", "", [](const Rule& /*r*/, Value x) { return emit("Sigmoid", {x}); });

  qlinear_unary(pack, "QLinearLeakyRelu", "", [](const Rule& r, Value x) {
    return emit("LeakyRelu", {x}, r.attributes());
  }).attribute("alpha", 0.01F);

  qlinear_unary(pack, "QLinearSoftmax", " <opset = 13>", softmax_of_opset)
      .required<int64_t>("opset")
      .attribute("axis", -1);

  qlinear_unary(pack, "QLinearReduceMean", " <axes = [1], keepdims = 1>",
                [](const Rule& r, Value x) {
                  return reduce("ReduceMean", x, r.attribute<Ints>("axes"), r.attribute<bool>("keepdims"));
                })
      .required<Ints>("axes")
      .required<int64_t>("keepdims");

  qlinear_unary(pack, "QLinearGlobalAveragePool", "", [](const Rule& r, Value x) {
    return on_images(r, x, [](Value images) { return emit("GlobalAveragePool", {images}); });
  }).attribute("channels_last", 0);

  const auto average_pool = [](const Rule& r, Value x) {
    return on_images(r, x,
                     [&](Value images) { return emit("AveragePool", {images}, r.attributes({"channels_last"})); });
  };
  with_window(qlinear_unary(pack, "QLinearAveragePool", " <kernel_shape = [2, 2]>", average_pool))
      .attribute("ceil_mode", 0)
      .attribute("count_include_pad", 0)
      .attribute("channels_last", 0);

  with_parameters(
      with_operand(with_operand(qlinear_schema(pack, "QLinearWhere").input("condition", DType::boolean), "X"), "Y"),
      "Z")
      .expansion([](Rule& r) {
        return quantized(r, where(r.input(0), dequantized(r, 1), dequantized(r, 4)), 7, r.input(1).dtype());
      })
      .example(
          "bool[2, 19], uint8[2, 19] in 0..99, []{0.125}, uint8[]{50}, uint8[19], []{0.25}, _, []{0.5}, uint8[]{9}");

  with_parameters(qlinear_schema(pack, "QLinearConcat"), "Y")
      .input("inputs", byte_types | DType::float32, param::variadic | param::setting)
      .required<int64_t>("axis")
      .expansion(qlinear_concat)
      .example(
          "float32[]{0.5}, uint8[]{9}, uint8[2, 3] in 0..99, float32[]{0.125}, uint8[]{50}, uint8[2, 4] in 0..99, "
          "float32[]{0.5}, uint8[]{9} <axis = 1>");

  with_window(microsoft_op(pack, "QLinearConv", "The standard op, for images that may be channels-last."))
      .traits(trait::surrogate_gradient)
      .type("T1", byte_types)
      .type("T2", byte_types)
      .type("T3", byte_types)
      .input("x", "T1")
      .input("x_scale", DType::float32, param::setting)
      .input("x_zero_point", "T1")
      .input("w", "T2")
      .input("w_scale", DType::float32, param::setting)
      .input("w_zero_point", "T2")
      .input("y_scale", DType::float32, param::setting)
      .input("y_zero_point", "T3")
      .input("B", DType::int32, param::optional)
      .output("y", "T3")
      .attribute("group", 1)
      .attribute("channels_last", 0)
      .expansion(qlinear_conv)
      .example(
          "[1, 4, 4, 2] in 0..99, []{0.1}, []{3}, int8[3, 2, 2, 2] in -9..9, []{0.1}, int8[]{0}, []{0.3}, uint8[]{99} "
          "<channels_last = 1>");
}

}  // namespace tenon
