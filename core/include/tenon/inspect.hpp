// What the packs make of a model, node by node.
#pragma once

#include <string>
#include <vector>

#include "tenon/training.hpp"

namespace tenon {

struct NodeReport {
  std::string name;
  std::string op;                   ///< qualified
  std::vector<std::string> inputs;  ///< "" where absent; then what its bodies capture
  std::vector<ValueInfo> outputs;   ///< as inferred; of undefined type after a missing op
  std::string pack;                 ///< empty if the op is missing
  std::string device;               ///< where its work is done, once rewrites have fused or replaced it
  int region = -1;                  ///< its position among the regions, if a pack has claimed it
};

/// Nodes that a pack has compiled as one.
struct RegionReport {
  std::string pack;
  std::string device;
  int64_t nodes = 0;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool was_cached = false;  ///< was read from the disk, and not compiled now
};

struct Inspection {
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> initializers;
  std::vector<ValueInfo> outputs;
  std::vector<NodeReport> nodes;
  std::string missing;  ///< the error that names every missing op, or empty
  std::vector<RegionReport> regions;
};

Inspection inspect(const Model& model, const SessionOptions& options = {});

/// The inputs that must be fed, as the file declares them. It needs no pack.
std::vector<ValueInfo> inputs_of(const Model& model);

/// Which float initializers would train if a loss read every output. For a given loss, ask a TrainingSession.
std::vector<WeightInfo> judge_weights(const Model& model, const SessionOptions& options = {},
                                      const TrainingOptions& training = {});

}  // namespace tenon
