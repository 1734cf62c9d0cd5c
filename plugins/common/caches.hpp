// The sizes of this processor's caches, from which kernels choose their blocks.
#pragma once

#include <cstdint>

namespace tenon {

/// How many floats the data caches of one core hold.
struct Caches {
  int64_t first;
  int64_t second;
};

/// What the system reports, within the range of real processors; or where it reports nothing, 32 and 512 KiB.
const Caches& caches();

}  // namespace tenon
