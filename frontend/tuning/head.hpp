// Replacing a linear layer, as for other classes.
#pragma once

#include "frontend/tuning/linear_layers.hpp"

namespace tenon::tuning {

/// A model that has been changed, and those of its initializers that the change is to train.
struct Edited {
  Model model;
  Names weights;
};

/// Applies the key `head`.
Edited with_new_head(const Network& network, const Setting& head, uint64_t seed);

/// Puts a float layer in the place of this one and of its bias. `weight` is [outputs, inputs], and `bias` may be empty.
Edited with_layer_replaced(const Network& network, const LinearLayer& layer, const Tensor& weight, const Tensor& bias);

}  // namespace tenon::tuning
