// Two shapes of product that recurrent layers spend their time in, and for which the general one is not the fastest.
#pragma once

#include "plugins/common/product.hpp"

namespace tenon {

/// The floats in a vector of this processor.
int64_t vector_width();

/// c += a b for a packed b and an a whose columns are contiguous, which it reads in place: a weight's gradient.
void add_outer_products(const Product<float>& product);
inline void add_outer_products(const Product<double>& product) { multiply_serial(product); }

/// Whether the general product's blocks and prefetches would cost more than they save.
inline bool has_few_rows(int64_t rows, int64_t depth) { return rows <= 2 || (rows <= 16 && depth <= 192); }

/// a times a packed b of whole vectors, with a bias or `accumulate` at most. Its time goes into fetching b;
/// `backwards` starts with the last panels, which the product before left in the cache.
void multiply_few_rows(const Product<float>& product, bool backwards);
inline void multiply_few_rows(const Product<double>& product, bool /*backwards*/) { multiply_serial(product); }

}  // namespace tenon
