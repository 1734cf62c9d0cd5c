// The kernels that normalize channels-last images by their own statistics: those of each channel over the batch, or
// with the attribute `groups`, those of each group of channels in each image.
#pragma once

#include "plugins/common/product.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// What follows the normalization.
Activation norm_activation(const AttributeReader& node);

Run prepare_normalize_columns(Prepare& p);
Run prepare_normalize_columns_gradient(Prepare& p);

}  // namespace tenon
