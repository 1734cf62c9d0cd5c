// What a container allows this process, by its control groups.
#pragma once

#include <filesystem>
#include <limits>

namespace tenon {

/// Infinite where no group sets a limit.
struct ContainerLimits {
  /// Those that the process had when this was first called.
  static const ContainerLimits& own();
  /// The tightest limits of the groups that `membership` lists and of their parents, in either version of cgroups.
  static ContainerLimits read(const std::filesystem::path& membership, const std::filesystem::path& mount);

  double cores = std::numeric_limits<double>::infinity();
  double bytes = std::numeric_limits<double>::infinity();
};

}  // namespace tenon
