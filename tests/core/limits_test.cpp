#include "core/support/limits.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <map>

namespace tenon {
namespace {

namespace fs = std::filesystem;

ContainerLimits limits_of(const std::map<std::string, std::string>& files) {
  const fs::path root = fs::temp_directory_path() / ("tenon-groups-" + std::to_string(getpid()));
  for (const auto& [name, content] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << "\n";
  }
  const ContainerLimits limits = ContainerLimits::read(root / "membership", root);
  fs::remove_all(root);
  return limits;
}

TEST(ContainerLimits, TheTightestParentCounts) {
  const ContainerLimits limits = limits_of({{"membership", "0::/pod/box"},
                                            {"pod/cpu.max", "150000 100000"},
                                            {"pod/memory.max", "max"},
                                            {"pod/box/cpu.max", "max 100000"},
                                            {"pod/box/memory.max", "1073741824"},
                                            {"other/cpu.max", "1 100000"}});
  EXPECT_EQ(limits.cores, 1.5);
  EXPECT_EQ(limits.bytes, 1 << 30);
}

TEST(ContainerLimits, Version1WithTheGroupMountedAsTheRoot) {
  const ContainerLimits limits = limits_of({{"membership", "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a"},
                                            {"cpu,cpuacct/cpu.cfs_quota_us", "300000"},
                                            {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                                            {"memory/memory.limit_in_bytes", "4096"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.bytes, 4096);
}

TEST(ContainerLimits, NoneAreInfinite) {
  const ContainerLimits limits =
      limits_of({{"membership", "3:cpu:/"}, {"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_TRUE(std::isinf(limits.cores));
  EXPECT_TRUE(std::isinf(limits.bytes));
}

}  // namespace
}  // namespace tenon
