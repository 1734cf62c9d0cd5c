// Applying the packs' rewrites.
#pragma once

#include "core/compile/emitter.hpp"

namespace tenon {

/// Whether any pack would see the file's nodes before they are expanded.
bool needs_held_nodes(const Context& context);

/// Prunes a graph whose outputs are set, and if the context optimizes, runs the rewrites up to that stage on it and on
/// its bodies. Nodes that are held are first offered to those packs, and then released.
void rewrite(Emitter& emitter, int last_stage = INT32_MAX);

/// Prunes a graph in which placement has expanded nodes, and offers their parts to the device's own rewrites.
void rewrite_for_device(Emitter& emitter);

/// Whether the rewrite that this thread is running must not see a node, because another pack has overridden its
/// kernel: a fusion would bypass that kernel.
bool is_off_limits(const ir::Node& node);

}  // namespace tenon
