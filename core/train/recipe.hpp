// The loss, the metrics and the optimizer that the settings name, as ops from the registry with their attributes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"
#include "tenon/training.hpp"

namespace tenon {

/// A term of the loss, or a metric.
struct Measure {
  std::string name;
  const OpEntry* op = nullptr;        ///< null for a loss that the model computes itself
  std::vector<std::string> operands;  ///< the model's value, and then arrays of the batch; "" is absent
  std::vector<ir::Attribute> attributes;
  double factor = 1;  ///< of a term

  bool lower_is_better = true;
  const OpEntry* result_op = nullptr;  ///< for a metric that is no mean
  std::vector<ir::Attribute> result_attributes;
  bool joins_rows = false;  ///< that op gets the batches' arrays one after another, and not their sum
};

/// The optimizer's settings for some of the weights.
struct WeightGroup {
  Setting pattern;  ///< whose key is the pattern; absent for all other weights
  std::vector<ir::Attribute> attributes;
  double rate = 0;
};

struct Recipe {
  Recipe(const TrainingOptions& options, const Registry& registry);
  void read_optimizer(const Setting& settings, const Registry& registry);
  /// Whether both optimizers give the same graphs.
  bool differs_only_in_rates(const Recipe& other) const;
  /// The loss's terms, and then the metrics.
  std::vector<Measure> measures() const;
  /// The names that the terms read, each once.
  std::vector<std::string> operands(bool of_metrics_too) const;

  std::vector<Measure> losses;
  std::vector<Measure> metrics;
  const OpEntry* optimizer = nullptr;
  std::vector<WeightGroup> groups;  ///< the first has no pattern; of the others, the last that matches applies
  std::optional<double> clip_norm;
  bool shards_optimizer = false;
  bool accumulates_by_targets = false;
};

}  // namespace tenon
