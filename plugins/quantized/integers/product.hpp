// The exact product or convolution of 8-bit integers, from which zero points are subtracted.
#pragma once

#include <optional>

#include "plugins/common/product.hpp"
#include "plugins/quantized/integers/weights.hpp"

namespace tenon {

/// Without a scale, c = a b in int32. With one, c = activation(scale a b + bias + residual) in float32; or, with a
/// quantization, the bytes that stand for scale a b + bias.
struct ByteProduct {
  ByteShape shape;
  int64_t m = 0;
  /// If given, a is a batch of channels-last images, and each of its windows is a row. Padding is the zero point.
  const Window* window = nullptr;
  Bytes a;
  int32_t a_zero_point = 0;
  const int32_t* packed_b = nullptr;
  void* c = nullptr;
  const float* scale = nullptr;
  bool scale_per_column = false;
  const float* bias = nullptr;
  const float* residual = nullptr;  // may be c
  Activation activation = Activation::none;
  std::optional<Quantization> quantization;
};

/// The bytes of scratch memory that multiply() needs for each thread.
int64_t scratch_size(const ByteShape& shape, int64_t m);

void multiply(const ByteProduct& product, uint8_t* scratch);

}  // namespace tenon
