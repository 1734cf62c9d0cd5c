// Summing the replicas' gradients.
#pragma once

#include "core/compile/emitter.hpp"
#include "core/replicas/layout.hpp"

namespace tenon {

/// Emits the sum of each gradient over the replicas that hold its weight, or with `scatters` this replica's
/// shard of that. Gradients travel in buckets, each of which starts as soon as the backward pass has filled it. Null
/// stays null.
Values sum_in_buckets(Emitter& emitter, const Layout& layout, const Values& weights, Values gradients, bool scatters);

}  // namespace tenon
