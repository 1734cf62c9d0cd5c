// What the product's driver needs of each instruction set.
#pragma once

#include "plugins/common/product.hpp"

namespace tenon {

struct Range {
  int64_t size() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

struct ProductKernels {
  int64_t panel_width;
  /// Computes these rows and columns of c, on the calling thread. The columns start at a panel's edge, and k > 0.
  void (*multiply)(const Product<float>& product, Range rows, Range columns);
  void (*pack_panel)(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel);
  void (*round_panel)(const Matrix<float>& b, int64_t depth, int64_t columns, float* panel);
};

const ProductKernels& product_kernels();

}  // namespace tenon
