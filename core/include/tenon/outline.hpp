// Looking at a model's nodes, and putting others between them. Unlike the builder, it needs no pack and infers nothing.
#pragma once

#include <string>
#include <vector>

#include "tenon/model.hpp"

namespace tenon {

struct NodeOutline {
  std::string op;                   ///< without its domain
  std::vector<std::string> inputs;  ///< "" where absent; then what its bodies capture
  std::vector<std::string> outputs;
};

/// Those of the main graph, each after the nodes that it reads.
std::vector<NodeOutline> nodes_of(const Model& model);

/// A copy in which the first input of node number `reader` passes through `part`. That is a model with one input, one
/// output and no weights, whose nodes take the opsets of `model`, and whose names `model` does not use.
Model with_part_before(const Model& model, size_t reader, const Model& part);

}  // namespace tenon
