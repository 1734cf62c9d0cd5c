// The operands of the ops that multiply matrices: their shapes by NumPy's rules, and the epilogue that a fused product
// applies to its result before it stores it.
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

/// The positions of the epilogue's inputs, which follow the two matrices.
inline constexpr int bias_input = 2;
inline constexpr int residual_input = 3;

/// Adds those inputs and the attribute `activation` to a schema.
Op with_epilogue(const Op& op);

/// Gives output 0 these dims, and checks the epilogue's inputs against them.
void set_product_dims(const Infer& c, const Dims& dims);

/// Lets the output take the residual's memory, and returns the activation.
Activation prepare_epilogue(const Prepare& p);

}  // namespace tenon
