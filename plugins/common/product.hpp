// The matrix product that all packs share. It needs no scratch memory, and its result does not depend on the number
// of threads. product-inl.hpp has its inner kernel, for callers that work on the sums while they are in registers.
#pragma once

#include <cstdint>

namespace tenon {

/// Element (i, j) is data[i * row_stride + j * column_stride].
template <class T>
struct Matrix {
  /// What pack_matrix() wrote. Only a product's right side may be packed.
  static Matrix from_packed(const T* data) { return {data, 0, 0, true}; }

  Matrix transposed() const { return {data, column_stride, row_stride}; }
  /// The part that starts at element (i, j).
  Matrix from(int64_t i, int64_t j) const { return {at(i, j), row_stride, column_stride}; }
  const T* at(int64_t i, int64_t j) const { return data + i * row_stride + j * column_stride; }

  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  bool packed = false;
};

/// The elements of a packed matrix: the product's own, or of 16 bits, which are widened as they are read.
enum class Packing { whole, float16, bfloat16 };

enum class Activation { none, relu, gelu, gelu_tanh, sigmoid, tanh, swish };

/// c = activation(alpha a b + bias + residual), where a is m x k and b is k x n. Any of the sizes may be 0.
template <class T>
struct Product {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix<T> a;
  Matrix<T> b;
  T* c = nullptr;
  int64_t c_stride = 0;     // between the rows of c, and of the residual
  bool accumulate = false;  // the residual is c itself
  T alpha = 1;
  const T* bias = nullptr;      // one for each column
  const T* residual = nullptr;  // may be c
  Activation activation = Activation::none;
  /// Rounds the elements of a float32 a and b to bfloat16. Each of the two then needs a stride of 1, or to have been
  /// packed with `bf16`.
  bool bf16 = false;
  Packing packing = Packing::whole;  // of b, for float32 without `bf16`
};

/// Uses the host's threads if the product is large enough.
void multiply(const Product<float>& product);
void multiply(const Product<double>& product);

/// Stays on the calling thread.
void multiply_serial(const Product<float>& product);
void multiply_serial(const Product<double>& product);

/// A packed k x n matrix is a series of panels, each a row-major matrix of k rows and this many columns. The last one
/// is padded with zeros. The width depends on the processor, and is the same for both element types.
int64_t packed_panel_width();

/// The elements that pack_matrix() writes.
int64_t packed_size(int64_t k, int64_t n);

/// Lays a right side out for reuse, best at an address that is aligned to 64 bytes. Uses threads as multiply() does.
/// With `bf16`, the panels start where they otherwise do, but their contents serve only a product with `bf16`.
void pack_matrix(const Matrix<float>& b, int64_t k, int64_t n, float* packed, bool bf16 = false);
void pack_matrix(const Matrix<double>& b, int64_t k, int64_t n, double* packed, bool bf16 = false);
/// For either type of 16 bits.
void pack_matrix(const Matrix<uint16_t>& b, int64_t k, int64_t n, uint16_t* packed);

}  // namespace tenon
