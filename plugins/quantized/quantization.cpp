#include "plugins/quantized/quantization.hpp"

#include <algorithm>
#include <cmath>

#include "plugins/common/patterns.hpp"

namespace tenon {
namespace {

/// Scales beyond these would overflow or vanish when they are multiplied or inverted.
constexpr double least_scale = 1e-18;
constexpr double greatest_scale = 1e18;

bool is_byte_conversion(const Node& node) {
  const bool quantizes = node.is("QuantizeLinear");
  if (!quantizes && !node.is("DequantizeLinear")) return false;
  const Value real = quantizes ? node.input(0) : node.output(0);
  const Value codes = quantizes ? node.output(0) : node.input(0);
  const bool is_float32 = real.dtype() == DType::float32 && node.input(1).dtype() == DType::float32 &&
                          node.attribute_or<int64_t>("precision", 0) <= static_cast<int64_t>(DType::float32);
  return is_float32 && byte_types.contains(codes.dtype()) && is_per_tensor(node.input(1));
}

}  // namespace

Node byte_dequantizer(Value x) {
  const Node node = x.producer("DequantizeLinear");
  return is_byte_conversion(node) ? node : Node();
}

std::optional<Quantization> fixed_quantization(const Node& node) {
  if (!is_byte_conversion(node)) return std::nullopt;
  const double scale = constant_number(node.input(1)).value_or(0);
  const std::optional<double> zero_point = node.input(2) ? constant_number(node.input(2)) : 0;
  if (!zero_point || !(scale >= least_scale && scale <= greatest_scale)) return std::nullopt;
  const Value codes = node.is("QuantizeLinear") ? node.output(0) : node.input(0);
  const int32_t low = codes.dtype() == DType::int8 ? -128 : 0;
  return Quantization{static_cast<float>(scale), static_cast<int32_t>(*zero_point), low, low + 255};
}

std::optional<Quantizer> Quantizer::of(const Node& node) {
  const std::optional<Quantization> quantization = fixed_quantization(node);
  if (!quantization) return std::nullopt;
  Quantizer found{node.input(0), *quantization, node.output(0).dtype()};
  while (found.x.used_once()) {
    const Node bound = found.x.producer();
    if (bound.is("Relu")) {
      found.clip(0, INFINITY);
    } else if (bound.is("Clip")) {
      const std::optional<double> low = bound.input(1) ? constant_number(bound.input(1)) : -INFINITY;
      const std::optional<double> high = bound.input(2) ? constant_number(bound.input(2)) : INFINITY;
      if (!low || !high || !(*low <= *high)) break;
      found.clip(*low, *high);
    } else {
      break;
    }
    found.x = bound.input(0);
  }
  return found;
}

void Quantizer::clip(double low, double high) {
  const auto code_of = [wide = quantization](double bound) {
    const double code = std::nearbyint(static_cast<float>(bound) / wide.scale) + static_cast<float>(wide.zero_point);
    return static_cast<int32_t>(std::clamp<double>(code, wide.low, wide.high));
  };
  quantization.low = code_of(low);
  quantization.high = code_of(high);
}

Attributes Quantizer::attributes() const {
  return {{"y_quantization", to_numbers(quantization)}, {"output_dtype", dtype}};
}

Floats to_numbers(const Quantization& q) {
  return {q.scale, static_cast<double>(q.zero_point), static_cast<double>(q.low), static_cast<double>(q.high)};
}

Quantization read_quantization(const AttributeReader& node, const char* name) {
  const auto given = node.attribute<Floats>(name);
  const auto is_code = [](double number) { return number >= -128 && number <= 255; };
  require(given.size() == 4 && given[0] > 0 && std::all_of(given.begin() + 1, given.end(), is_code), name, " is ",
          given, ", but a scale, a zero point, and the least and the greatest code are expected");
  const auto code = [&](int i) { return static_cast<int32_t>(given[i]); };
  return {static_cast<float>(given[0]), code(1), code(2), code(3)};
}

Op with_quantized_output(const Op& op) { return op.optional<Floats>("y_quantization").optional<DType>("output_dtype"); }

void set_quantized_output(const Infer& c) {
  read_quantization(c, "y_quantization");
  const auto dtype = c.attribute<DType>("output_dtype");
  require(byte_types.contains(dtype), "output_dtype is ", dtype, ", but one of ", byte_types, " is expected");
  c.set_dtype(0, dtype);
}

}  // namespace tenon
