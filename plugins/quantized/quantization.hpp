// What the rewrites know of QuantizeLinear and DequantizeLinear nodes.
#pragma once

#include <optional>

#include "plugins/common/quantization.hpp"
#include "plugins/quantized/integers/bytes.hpp"

namespace tenon {

/// The DequantizeLinear that gives x, if it takes bytes to float32 with one scale and one zero point.
Node byte_dequantizer(Value x);

/// What a QuantizeLinear or a DequantizeLinear does, if it is between bytes and float32, and has one constant, positive
/// scale and one constant zero point.
std::optional<Quantization> fixed_quantization(const Node& node);

/// A QuantizeLinear together with the Relu and Clip nodes before it, which only narrow its range.
struct Quantizer {
  static std::optional<Quantizer> of(const Node& node);

  /// Takes in bounds on x.
  void clip(double low, double high);

  /// The attributes that with_quantized_output() declares.
  Attributes attributes() const;

  Value x;
  Quantization quantization;
  DType dtype;
};

/// A quantization as an attribute, and back.
Floats to_numbers(const Quantization& quantization);
Quantization read_quantization(const AttributeReader& node, const char* name);

/// Declares the attributes y_quantization and output_dtype.
Op with_quantized_output(const Op& op);
/// Checks them, and gives output 0 its type.
void set_quantized_output(const Infer& c);

}  // namespace tenon
