// Checking a whole pack. Its code runs only in child processes, so that a crash or a hang is a finding.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tenon/session.hpp"

namespace tenon::checking {

struct Report {
  std::string pack;  ///< its name and versions; empty if it does not load
  std::vector<std::string> faults;
  std::set<std::string> checked;                 ///< its parts
  std::map<std::string, std::string> unchecked;  ///< with the reasons
};

/// `options` find the other packs. An op may take `seconds`. This process must not have started a thread.
Report check_pack(const std::filesystem::path& file, SessionOptions options, unsigned seconds);

}  // namespace tenon::checking
