#pragma once

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"

namespace tenon {

/// Drops the inputs, outputs and attributes of a source graph's nodes that their schemas mark as for training only.
/// Whatever read an updated state reads the state itself.
void switch_to_inference(ir::Graph& source, const Registry& registry);

}  // namespace tenon
