// The inputs of exported transformers that follow from their tokens.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tenon/tensor.hpp"

namespace tenon {

/// Whether an input of this name can be made from arrays of these names and ranks.
bool can_fill(const std::string& input, const std::map<std::string, int>& ranks);

/// Adds those of `inputs` that the batch lacks, and that can be made from its `input_ids`. Positions start at
/// 0, so they are refused beside a cache that is given, or `state` that is carried.
void fill_inputs(Tensors& batch, const std::vector<ValueInfo>& inputs, bool carries_state);

}  // namespace tenon
