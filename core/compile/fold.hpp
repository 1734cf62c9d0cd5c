// Computing nodes while a graph is being made.
#pragma once

#include "core/graph/graph.hpp"

namespace tenon {

inline constexpr size_t small_constant_bytes = 512;  // shapes, axes and scalars

enum class Folding {
  small,    ///< only small outputs are computed
  compact,  ///< and all others that do not make a weight larger, as dequantizing it does
  all,
};

/// Gives the types of an inferred node's outputs their data, as far as that can be known now, and returns whether all
/// of it is. Sizes that are only partly known pass through ops that merely move them. A node that only Folding::all
/// would compute is marked as waiting.
bool fold(ir::Node& node, Folding folding);

}  // namespace tenon
