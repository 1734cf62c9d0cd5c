// Nodes that a pack has claimed and compiled. They run as one node, whose op is the region.
#pragma once

#include <optional>

#include "core/compile/emitter.hpp"

namespace tenon {

struct Region : OpEntry {
  std::shared_ptr<ir::Graph> graph = std::make_shared<ir::Graph>();  ///< its captures are the weights that were freed
  bool was_cached = false;
  std::shared_ptr<Device> stream;
  std::shared_ptr<const void> bytes;  ///< the compiled form
  std::shared_ptr<void> loaded;
};

/// Null unless the node stands for one.
inline const Region* region_of(const ir::Node& node) { return static_cast<const Region*>(node.region.get()); }

/// Has the pack compile the nodes, which are in order and leave no cycle, and gives their readers the region's outputs.
/// If that fails, the graph is as it was.
void replace_by_region(Emitter& emitter, const LoadedPack& pack, const std::vector<ir::Node*>& nodes);

}  // namespace tenon
