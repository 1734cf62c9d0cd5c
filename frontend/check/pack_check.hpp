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
  std::vector<std::string> notes;                ///< what it hides of other packs, and they of it
  std::set<std::string> checked;                 ///< its parts
  std::map<std::string, std::string> unchecked;  ///< with the reasons
};

struct Request {
  std::filesystem::path file;
  unsigned seconds;  ///< that one sample may take
  bool is_quick;     ///< no example is varied, and races are left to chance
  std::string op;    ///< the only one to check, with or without its domain; or empty
};

/// `options` find the other packs. This process must not have started a thread.
Report check_pack(const Request& request, SessionOptions options);

}  // namespace tenon::checking
