#pragma once

#include <string>
#include <string_view>

#include "tenon/setting.hpp"

namespace tenon {

/// One YAML document, with aliases and merge keys expanded. Each `where` is "<origin>:<line>: <key path>", or for a
/// value that is to go at `key_path` of another tree, "<origin>: <key path>".
Setting parse_yaml(std::string_view yaml, const std::string& origin, const std::string& key_path = "");

}  // namespace tenon
