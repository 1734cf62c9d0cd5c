#pragma once

#include "tenon/setting.hpp"
#include "tenon/tensor.hpp"

namespace tenon {

/// A weight as an entry of `init` makes it, with torch.nn.init's meanings. It depends only on the seed and the name.
Tensor initial_values(const Setting& entry, const std::string& name, const Tensor& type, uint64_t seed);

}  // namespace tenon
