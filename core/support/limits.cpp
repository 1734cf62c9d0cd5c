#include "core/support/limits.hpp"

#include <algorithm>
#include <fstream>
#include <string>

namespace tenon {
namespace {

/// A file's first number, over its second if it has one. No limit is written "max" or -1.
double limit_in(const std::filesystem::path& file) {
  std::ifstream stream(file);
  double amount = 0;
  double period = 0;
  if (!(stream >> amount) || amount <= 0) return std::numeric_limits<double>::infinity();
  return stream >> period ? amount / period : amount;
}

}  // namespace

const ContainerLimits& ContainerLimits::own() {
  static const ContainerLimits limits = read("/proc/self/cgroup", "/sys/fs/cgroup");
  return limits;
}

ContainerLimits ContainerLimits::read(const std::filesystem::path& membership, const std::filesystem::path& mount) {
  ContainerLimits limits;
  const auto tighten = [&](const std::filesystem::path& group) {
    // std::min keeps its first argument beside the NaN of infinity over infinity.
    limits.cores = std::min(limits.cores, limit_in(group / "cpu.max"));
    limits.cores = std::min(limits.cores, limit_in(group / "cpu.cfs_quota_us") / limit_in(group / "cpu.cfs_period_us"));
    limits.bytes = std::min({limits.bytes, limit_in(group / "memory.max"), limit_in(group / "memory.limit_in_bytes")});
  };
  std::ifstream lines(membership);
  std::string number;
  std::string controllers;  // none in version 2
  std::string path;
  while (std::getline(lines, number, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path)) {
    std::filesystem::path group = mount / controllers;
    tighten(group);
    for (const std::filesystem::path& part : std::filesystem::path(path).relative_path()) tighten(group /= part);
  }
  return limits;
}

}  // namespace tenon
