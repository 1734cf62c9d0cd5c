// The shapes of a product of two stacks of matrices, by NumPy's rules.
#pragma once

#include <vector>

#include "plugins/common/product.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// The dims of the product. A vector is a row on the left and a column on the right, and that axis is then dropped.
Dims product_dims(const Dims& a, const Dims& b);

/// For dims that are all known, as they are in a kernel.
Shape known_sizes(const Dims& dims);

/// The product as a series of products of single matrices, whose results follow one another.
struct ProductBatch {
  /// Where the two matrices of one product start, counted in matrices.
  struct Pair {
    int64_t a;
    int64_t b;
  };

  /// With `stack_rows`, the matrices of a that share the only matrix of b become one tall matrix.
  ProductBatch(const Shape& a, const Shape& b, bool stack_rows = true);

  int64_t count() const { return static_cast<int64_t>(pairs.size()); }

  int64_t m;
  int64_t n;
  int64_t k;
  std::vector<Pair> pairs;
};

/// Computes a batch, of which `first` describes the first product.
template <class T>
void multiply_batch(const ProductBatch& batch, const Product<T>& first);

}  // namespace tenon
