// The fused products take in the scale and the quantization that follow them. The math pack does the same for the rest
// of the epilogue.
#include "plugins/quantized/integers/fused.hpp"

#include "plugins/common/patterns.hpp"
#include "plugins/common/product_operands.hpp"
#include "plugins/quantized/quantization.hpp"

namespace tenon {
namespace {

constexpr int zero_point_input = 4;
constexpr int scale_input = 5;

/// The fused product that gives y, if nothing else reads y.
Node private_product(Value y) {
  const Node node = y.used_once() ? y.producer() : Node();
  return node.is("ai.tenon.QuantizedMatMul") || node.is("ai.tenon.QuantizedConv") ? node : Node();
}

Value emit_like(const Node& product, const Values& inputs, const Attributes& attributes) {
  return emit(text(product.domain(), ".", product.op_type()), inputs, attributes);
}

/// Cast(product) * scale, as quantizers write it.
Values absorb_scale(Rule& r) {
  for (int side = 0; side < 2; ++side) {
    const Value y = r.input(side);
    const Value scale = r.input(1 - side);
    const Node conversion = y.producer("Cast");
    if (!conversion || y.dtype() != DType::float32 || !y.used_once()) continue;
    const Node product = private_product(conversion.input(0));
    if (!product || product.input(scale_input) || !fits_into(scale, y)) continue;
    if (scale.dims().product(0, scale.rank() - 1) != 1) continue;
    return emit_like(product,
                     {product.input(0), product.input(1), Value(), Value(), product.input(zero_point_input), scale},
                     product.attributes());
  }
  return {};
}

Values absorb_quantization(Rule& r) {
  std::optional<Quantizer> quantizer = Quantizer::of(r);
  const Node product = quantizer ? private_product(quantizer->x) : Node();
  if (!product || product.input(residual_input)) return {};
  const auto activation = product.attribute<std::string_view>("activation");
  if (activation != "none" && activation != "relu") return {};
  if (activation == "relu") quantizer->clip(0, INFINITY);
  Attributes attributes = product.attributes({"activation"});
  for (const Attribute& attribute : quantizer->attributes()) attributes.push_back(attribute);
  return emit_like(product, product.inputs(), attributes);
}

}  // namespace

void expect_one_or(TypeView x, const char* name, Dim count) {
  if (!x || !x.has_rank()) return;
  const Dim found = x.dims().product();
  require(!differs(found, 1) || !differs(found, count), name, " has the shape ", x.dims(),
          ", but one element is expected",
          count == 1 ? "" : text(", or one for each of the ", count, " output channels"));
}

int32_t only_zero_point(TensorView x) { return x ? Bytes(x)[0] : 0; }

Op fused_byte_schema(const Pack& pack, const char* name) {
  const Op op = pack.op("ai.tenon", name, 1).type("T", byte_types).input("A", "T").input("B", DType::int32);
  return with_quantized_output(with_epilogue(op))
      .input("a_zero_point", "T", param::optional)
      .input("scale", DType::float32, param::optional)
      .output("Y", byte_types | DType::int32 | DType::float32)
      .required<Ints>("packed_shape");
}

void infer_fused_type(const Infer& c) {
  c.set_dtype(0, c.input(scale_input) ? DType::float32 : DType::int32);
  if (c.has_attribute("y_quantization")) set_quantized_output(c);
}

void infer_fused_dims(const Infer& c, const ByteShape& shape, const Dims& dims) {
  const bool quantizes = c.has_attribute("y_quantization");
  const bool needs_floats = c.input(residual_input) || c.attribute<std::string_view>("activation") != "none";
  require(c.input(scale_input) || !(c.input(bias_input) || needs_floats || quantizes),
          "a bias, a residual, an activation or a quantization needs a scale");
  require(!quantizes || !needs_floats, "a quantized result has no residual and no activation");
  c.expect(1, "the packed B", {packed_size(shape)});
  expect_one_or(c.input(zero_point_input), "a_zero_point", 1);
  expect_one_or(c.input(scale_input), "scale", shape.columns());
  set_product_dims(c, dims);
}

Run prepare_fused_bytes(const Prepare& p, const ByteShape& shape, std::optional<Window> window) {
  const Shape result = p.output(0).shape();
  ByteProduct plan{.shape = shape, .m = result.product(0, result.size() - 1), .activation = prepare_epilogue(p)};
  if (p.has_attribute("y_quantization")) plan.quantization = read_quantization(p, "y_quantization");
  const auto scratch = p.scratch<uint8_t>(scratch_size(shape, plan.m) * thread_count());
  return [plan, scratch, window = std::move(window)](Call& call) {
    const TensorView scale = call.input(scale_input);
    ByteProduct product = plan;
    product.window = window ? &*window : nullptr;
    product.a = Bytes(call.input(0));
    product.a_zero_point = only_zero_point(call.input(zero_point_input));
    product.packed_b = call.in<int32_t>(1);
    product.c = call.output(0).raw();
    product.scale = scale.data<float>();
    product.scale_per_column = scale && scale.count() > 1;
    product.bias = call.in<float>(bias_input);
    product.residual = call.in<float>(residual_input);
    multiply(product, scratch(call));
  };
}

Value start_byte_fusion(const char* op, const Node& node, Value packed, const Attributes& attributes) {
  return emit(op, {node.input(0), packed, Value(), Value(), node.input(2)}, attributes);
}

TENON_OPS(pack) {
  pack.rewrite("scale into 8-bit product", "Mul", Stage::fuse, absorb_scale);
  pack.rewrite("quantization into 8-bit product", "QuantizeLinear", Stage::fuse, absorb_quantization);
}

}  // namespace tenon
