// Quantized activations, as the kernels see them.
#pragma once

#include <cstdint>

#include "tenon/sdk/tensor_view.hpp"

namespace tenon {

/// Elements of int8 or uint8.
struct Bytes {
  Bytes() = default;
  explicit Bytes(TensorView x) : data(x.raw<uint8_t>()), is_signed(x && x.dtype() == DType::int8) {}

  int32_t operator[](int64_t i) const { return is_signed ? static_cast<int8_t>(data[i]) : data[i]; }

  /// An exclusive or with flip() makes an element unsigned, by adding shift().
  uint8_t flip() const { return is_signed ? 0x80 : 0; }
  int32_t shift() const { return flip(); }

  const uint8_t* data = nullptr;
  bool is_signed = false;
};

/// code = clamp(round(x / scale) + zero_point, low, high)
struct Quantization {
  friend bool operator==(const Quantization&, const Quantization&) = default;

  float scale = 1;
  int32_t zero_point = 0;
  int32_t low = 0;
  int32_t high = 255;
};

}  // namespace tenon
