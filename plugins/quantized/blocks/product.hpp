// The product of floats and weights that are quantized in blocks.
#pragma once

#include "plugins/quantized/blocks/weights.hpp"

namespace tenon {

/// c = activation(a w + bias + residual), where a has m dense rows and w is the weights or their transpose.
struct BlockProduct {
  /// The rows of w, and its columns.
  int64_t depth() const { return adjoint ? format.n : format.k; }
  int64_t columns() const { return adjoint ? format.k : format.n; }

  BlockFormat format;
  int64_t m = 0;
  bool adjoint = false;  // w is the transpose
  /// Allows rounding a to 8 bits, with a scale for each block of each row.
  bool int8_activations = false;
  const float* a = nullptr;
  const int32_t* packed = nullptr;
  float* c = nullptr;
  const float* bias = nullptr;
  const float* residual = nullptr;  // may be c
  Activation activation = Activation::none;
};

/// The floats of scratch memory that multiply() needs for each thread.
int64_t scratch_size(const BlockProduct& product);

void multiply(const BlockProduct& product, float* scratch);

}  // namespace tenon
