#include "plugins/common/caches.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace tenon {
namespace {

constexpr int64_t kib = 1024;

/// In bytes, or 0. On Arm only the kernel knows; it lists the first data cache as 0 and the second cache as 2.
int64_t listed_size(int index) {
  int64_t size = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/size") >> size;
  return size * kib;
}

int64_t cache_floats([[maybe_unused]] int level, int64_t usual_bytes) {
  int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#endif
  if (bytes <= 0) bytes = listed_size(level == 1 ? 0 : 2);
  if (bytes <= 0) bytes = usual_bytes;
  // A much larger one is shared by several cores.
  return std::clamp(bytes, usual_bytes / 2, usual_bytes * 2) / static_cast<int64_t>(sizeof(float));
}

}  // namespace

const Caches& caches() {
  static const Caches found{cache_floats(1, 32 * kib), cache_floats(2, 512 * kib)};
  return found;
}

}  // namespace tenon
