// Trading time for memory in a training step.
#pragma once

#include "core/compile/emitter.hpp"
#include "tenon/setting.hpp"

namespace tenon {

/// Makes the backward pass of a finished graph compute some of the forward values again, instead of keeping them.
/// `last_forward` is the node that ends the forward pass. The nodes' annotations say which values are kept, and with
/// the setting `auto`, so do their sizes. That is the default where a memory limit needs it.
void recompute(Emitter& emitter, const Setting& setting, const ir::Node* last_forward);

}  // namespace tenon
