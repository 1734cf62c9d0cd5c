// Computing nodes while a graph is being made.
#pragma once

#include "core/graph/graph.hpp"

namespace tenon {

inline constexpr size_t small_constant_bytes = 512;  // shapes, axes and scalars

/// Gives the types of an inferred node's outputs their data, as far as that can be known now, and returns whether all
/// of it is. Sizes that are only partly known pass through ops that merely move them. Unless `eager`, only small
/// outputs are computed.
bool fold(const ir::Node& node, bool eager);

}  // namespace tenon
