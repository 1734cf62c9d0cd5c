// Cutting a model into the stages of a pipeline.
#pragma once

#include <set>

#include "core/compile/emitter.hpp"
#include "core/replicas/layout.hpp"

namespace tenon {

/// A value that one stage hands to the next, which may only pass it on.
struct Crossing {
  std::string gradient_name() const { return "the gradient of " + name; }

  std::string name;
  Tensor type;
  bool has_gradient = false;  ///< a float that depends on a weight
};

/// This replica's part of the model.
struct Stage {
  std::set<int64_t> positions;  ///< of the source graph's nodes
  std::vector<Crossing> received;
  std::vector<Crossing> sent;
  bool is_last = true;  ///< it has the loss
  int64_t micro_batches = 1;
};

/// What is to be cut.
struct TrainedGraph {
  const ir::Graph& source;
  std::vector<ir::Node*> nodes;                ///< those that the loss needs, in order
  std::vector<const ir::Value*> loss_sources;  ///< the values that the loss reads
  std::set<std::string> weights;
};

/// Reads `train.pipeline` and the nodes' annotations, and sets the layout's stages and holders. There is no stage if
/// the model has fewer than two, or the run has one replica.
std::optional<Stage> plan_stage(const TrainedGraph& graph, const Context& context, const Setting& pipeline,
                                Layout& layout);

}  // namespace tenon
