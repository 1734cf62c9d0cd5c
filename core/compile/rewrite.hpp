// Applying the packs' rewrites.
#pragma once

#include "core/compile/emitter.hpp"

namespace tenon {

/// Prunes a graph whose outputs are set, and if the context optimizes, runs the rewrites up to that stage on it and on
/// its bodies.
void rewrite(Emitter& emitter, int last_stage = INT32_MAX);

}  // namespace tenon
