// The product of two stacks of matrices.
#pragma once

#include "plugins/common/product_operands.hpp"

namespace tenon {

/// Computes a batch, of which `first` describes the first product.
template <class T>
void multiply_batch(const ProductBatch& batch, const Product<T>& first);

}  // namespace tenon
