// Asking the packs what they know of a file's producer. The core itself knows only the format.
#pragma once

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"
#include "tenon/importer.h"

namespace tenon {

/// The importers of those packs, in their order.
std::vector<const TenonImporter*> importers_of(const std::vector<const LoadedPack*>& packs);

/// By the packs that are found without a session. Its own metadata is not set.
TenonDialect dialect_of(const std::map<std::string, std::string>& metadata);

/// Values of a source graph, each with the reason for its mark.
struct ImportMarks {
  std::unordered_map<const ir::Value*, std::string> no_weight;
  std::unordered_map<const ir::Value*, std::string> lost_gradient;
  std::unordered_map<const ir::Value*, std::string> merged;
};

/// Also adds to the graph's aliases; doing so again adds none.
ImportMarks apply_import_rules(ir::Graph& source, const Registry& registry);

}  // namespace tenon
