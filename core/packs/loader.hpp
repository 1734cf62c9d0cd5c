// Finding pack files and loading them.
#pragma once

#include <filesystem>
#include <vector>

#include "core/packs/pack.hpp"

namespace tenon {

/// The packs in `first`, those of register_pack(), and those in TENON_PLUGIN_PATH, Python's packages and the
/// installation: in that order, and by name within a folder. A file is loaded once per process and never unloaded. A
/// broken one comes back with its refusal.
std::vector<const LoadedPack*> load_packs(const std::vector<std::filesystem::path>& first);

}  // namespace tenon
