// The key `stop_gradient`: values through which no gradient passes.
#pragma once

#include <set>
#include <string>

#include "core/graph/graph.hpp"
#include "tenon/setting.hpp"

namespace tenon {

/// The main graph's values that a pattern matches, by their names or their nodes'. One that matches none is an error.
std::set<std::string> find_stopped(const ir::Graph& source, const Setting& patterns);

/// Whether every reader of a value is stopped itself, so that the value needs no node to stop it, which would keep its
/// neighbours from fusing.
bool has_only_stopped_readers(const ir::Value& value, const std::set<std::string>& stopped);

}  // namespace tenon
