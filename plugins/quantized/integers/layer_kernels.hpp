// The kernels of the layers between quantized convolutions.
#pragma once

#include "plugins/common/window.hpp"
#include "plugins/quantized/integers/bytes.hpp"

namespace tenon {

/// A run of quantized numbers, or with a step of 0 one that is repeated.
struct ByteRun {
  Bytes codes;
  int64_t step = 1;
  Quantization quantization;
};

enum class ByteOperation { add, subtract, multiply };

/// Quantizes the results of an operation on two runs.
void combine_bytes(ByteOperation operation, const ByteRun& a, const ByteRun& b, int64_t count,
                   const Quantization& quantization, uint8_t* y);

enum class BytePoolKind { maximum, average, average_with_padding };

/// Over channels-last images. A maximum keeps the quantization of x.
struct BytePool {
  Window window;
  int64_t channels;
  BytePoolKind kind;
  Quantization x_quantization;
  Quantization y_quantization;
};

void pool_bytes(const BytePool& pool, Span pixels, Bytes x, uint8_t* y);

}  // namespace tenon
