// Which initializers train, and what they start as.
#pragma once

#include <vector>

#include <set>
#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"
#include "core/train/ties.hpp"
#include "tenon/training.hpp"

namespace tenon {

/// Whether a glob pattern matches an initializer, by its own name or an alias.
bool matches(const ir::Graph& source, const std::string& pattern, const std::string& name);

struct PreparedWeights {
  std::vector<WeightInfo> infos;  ///< of each float initializer
  std::vector<Tie> ties;
  std::set<std::string> stopped;          ///< the values that `stop_gradient` names
  std::set<std::string> chosen_by_alias;  ///< the weights that a `trainable` pattern matches, but not by their own name
};

/// Applies the packs' import rules, the ties and `init` to a source graph, and judges each of its float initializers.
/// `loss_sources` are the values that the loss reads. A pattern that matches nothing is an error.
PreparedWeights prepare_weights(ir::Graph& source, const Registry& registry,
                                const std::vector<const ir::Value*>& loss_sources, const TrainingOptions& options,
                                uint64_t seed);

}  // namespace tenon
