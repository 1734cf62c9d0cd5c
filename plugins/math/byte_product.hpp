// The exact product of matrices of 8-bit integers, from which zero points are subtracted.
#pragma once

#include <cstdint>

#include "plugins/common/product.hpp"

namespace tenon {

/// Dense rows of int8 or uint8, or their zero points.
struct Bytes {
  int32_t operator[](int64_t i) const { return is_signed ? static_cast<int8_t>(data[i]) : data[i]; }

  const uint8_t* data = nullptr;
  bool is_signed = false;
};

/// With a scale, c = activation(scale a b + bias + residual) in float32. Without one, c = a b in int32.
struct ByteProduct {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Bytes a;
  int32_t a_zero_point = 0;
  const int32_t* packed_b = nullptr;
  void* c = nullptr;
  const float* scale = nullptr;
  bool scale_per_column = false;
  const float* bias = nullptr;
  const float* residual = nullptr;  // may be c
  Activation activation = Activation::none;
};

/// The words that pack_bytes() writes.
int64_t packed_bytes_size(int64_t k, int64_t n);

/// Lays out a right side with its zero points, of which there are 0, 1 or n.
void pack_bytes(Bytes b, int64_t k, int64_t n, Bytes zero_points, int64_t zero_point_count, int32_t* packed);

/// The words of scratch memory that multiply() needs for each thread.
int64_t byte_product_scratch(int64_t m, int64_t k);

void multiply(const ByteProduct& product, int32_t* scratch);

}  // namespace tenon
