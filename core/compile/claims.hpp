// Asking the packs which nodes they take, and cutting those into regions.
#pragma once

#include "core/compile/emitter.hpp"

namespace tenon {

/// The packs that compile regions for the context's device, in search order.
std::vector<const LoadedPack*> region_packs(const Context& context);

/// Replaces what they claim of a graph whose outputs are set, by regions that cannot be joined without a cycle.
void form_regions(Emitter& emitter);

}  // namespace tenon
