// Vector kernels of softmax and of the normalizations, on the calling thread.
#pragma once

#include <cstdint>

#include "plugins/common/product.hpp"

namespace tenon {

/// `count` lines of `length` elements. Lines with a step of 1 follow each other; others lie side by side.
struct Lines {
  int64_t count;
  int64_t length;
  int64_t step = 1;
};

/// y = (x - mean) / sqrt(variance + epsilon) * scale + bias along each row. Unless `centered`, the mean counts as 0.
struct RowNorm {
  int64_t length;
  float epsilon;
  bool centered;
  const float* scale = nullptr;
  const float* bias = nullptr;
};

/// y = (x - mean) * gain + bias, with one of each per column, and then none, relu, swish or gelu.
struct ColumnNorm {
  int64_t columns;
  const float* mean;
  const float* gain;
  const float* bias;
  Activation activation;
};

/// In each of these, y may be x and dx may be dy.
struct RowKernels {
  void (*softmax)(Lines, bool logarithm, const float* x, float* y);
  void (*softmax_gradient)(Lines, bool logarithm, const float* y, const float* dy, float* dx);

  /// The largest absolute value, which is NaN if any element is.
  float (*largest_size)(const Matrix<float>&, int64_t rows, int64_t columns);

  void (*normalize_rows)(const RowNorm&, int64_t rows, const float* x, float* y);
  /// Also adds the gradients of the scale and of the bias to the two rows of `sums`, if given.
  void (*normalize_gradient_rows)(const RowNorm&, int64_t rows, const float* x, const float* dy, float* dx,
                                  float* sums);

  /// Writes two rows: the sums of d and of d^2, where d is a row less the first one.
  void (*column_moments)(int64_t rows, int64_t columns, const float* x, float* sums);
  void (*normalize_columns)(const ColumnNorm&, int64_t rows, const float* x, float* y);
  /// Writes two rows: the sums of g and of g (x - mean), where g is dy times the activation's slope. If that is dear to
  /// compute, it leaves g in dx for the next kernel.
  void (*column_gradient_sums)(const ColumnNorm&, int64_t rows, const float* x, const float* dy, float* dx,
                               float* sums);
  /// dx = gain g - offset - slope (x - mean), with the offsets and the slopes in the two rows of `fit`.
  void (*normalize_gradient_columns)(const ColumnNorm&, int64_t rows, const float* x, const float* dy, const float* fit,
                                     float* dx);
};

const RowKernels& row_kernels();

/// Elements that are worth a thread in these kernels.
inline constexpr int64_t row_grain = 8192;

}  // namespace tenon
