// What a pack registers.
#pragma once

#include <deque>
#include <filesystem>
#include <map>

#include "core/graph/op.hpp"
#include "tenon/regions.h"

struct TenonPack {};

namespace tenon {

struct RewriteEntry {
  std::string name;
  std::string op;  ///< qualified, or empty for every node
  int stage = 0;
  Callback<TenonRule> rule;
};

struct DeviceEntry {
  std::string name;
  TenonDevice functions;
  const LoadedPack* pack;
};

/// One library, loaded or refused.
struct LoadedPack : TenonPack {
  /// Whether such a value exists in the version of the interface that the pack states.
  bool knows(const Tensor& type) const {
    constexpr TypeSet since_1_1 = DType::string | DType::float6e2m3 | DType::float6e3m2;
    return needed_minor >= 1 || !(since_1_1.contains(type.dtype()) || type.is_maps());
  }

  std::filesystem::path file;
  std::string name;
  std::string version;
  std::string refusal;        ///< empty if it loaded
  uint32_t needed_minor = 0;  ///< version of the interface

  std::map<std::string, int> opsets;
  std::deque<OpEntry> ops;
  std::vector<RewriteEntry> rewrites;
  std::vector<AttributeSchema> options;
  std::vector<DeviceEntry> devices;
  std::map<std::string, const void*> services;
  std::optional<TenonRegionCompiler> region_compiler;
  std::map<std::string, std::string> relies_on;  ///< other packs, each with its least version or ""
};

}  // namespace tenon
