#pragma once

#include <string>

#include "tenon/sdk/graph.hpp"

namespace tenon {

/// The node's op, as emit() spells it.
inline std::string qualified_name(const Node& node) {
  return std::string(node.domain()).append(node.domain().empty() ? "" : ".").append(node.op_type());
}

}  // namespace tenon
