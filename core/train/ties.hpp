// Tied embeddings. Exporters often store a table twice: once to look tokens up, and once, mostly transposed, for the
// product that scores them. The two are one weight.
#pragma once

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"

namespace tenon {

struct Tie {
  /// The copy's elements from the table's. It is its own inverse.
  Tensor copy_of(const Tensor& table_elements) const;

  std::string table;
  std::string copy;
  bool is_transposed = false;
  bool was_input = false;  ///< the file lists the copy among the graph's inputs
};

/// Finds each float matrix that equals a table or its transpose, and is read after a lookup in that table. In the
/// source graph it becomes a node's result, and its names become aliases of the table.
std::vector<Tie> tie_embeddings(ir::Graph& source, const Registry& registry);

/// Makes the copy an initializer again, and returns it.
ir::Value* untie(ir::Graph& source, const Tie& tie, Tensor elements);

}  // namespace tenon
