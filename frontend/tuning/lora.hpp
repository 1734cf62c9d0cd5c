// An adapter in a model's graph. Each adapted product gets the branch y + dropout(x) A' scale B', in standard nodes.
#pragma once

#include "frontend/tuning/adapter.hpp"
#include "frontend/tuning/head.hpp"

namespace tenon::tuning {

/// A module's name and this are the initializer by which its branch is known.
inline const std::string scale_name = ".lora_scale";

/// What the key `lora` describes, without `from`. It adds nothing yet, and leaves out the layers with these weights.
Adapter new_adapter(const Network& network, const Setting& lora, const Names& except, uint64_t seed);

/// Adds the branches of the adapter's modules.
Edited with_branches(const Network& network, const Adapter& adapter);

/// The modules and the dropout of a model's branches.
Adapter adapter_in(const Tensors& initializers);

/// Whether an initializer belongs to a branch.
bool is_of_adapter(const std::string& initializer);

/// Takes each branch into its layer's weight, if that is floats which no other layer reads.
Model merged(const Network& network);

}  // namespace tenon::tuning
