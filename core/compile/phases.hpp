// The order of a graph's nodes, and under a memory limit their phases.
#pragma once

#include "core/graph/graph.hpp"

namespace tenon {

/// How much a program gives up to fit its memory limit. Each level includes those before it.
enum class Thrift {
  gradients,  ///< they wait outside the limit until all are checked
  recompute,  ///< the backward pass computes forward values again
  idle,       ///< every value that a whole phase leaves unread waits outside
};

/// Runs the nodes with a higher `__schedule_priority` earlier, where their inputs allow.
void follow_priorities(ir::Graph& graph);

/// Gives each node of a pruned graph its phase, and marks the values that are parked. Unless the model says otherwise,
/// a phase has the work on one weight.
void divide_into_phases(ir::Graph& graph, Thrift thrift);

/// Whether it can be worth keeping outside a limit.
bool may_be_large(const ir::Value& value);

/// Whether a reader gets the value from where it is parked.
inline bool is_fetched_for(const ir::Node& reader, const ir::Value& value) {
  return value.is_parked && reader.phase > value.producer->phase + 1;
}

}  // namespace tenon
