// How much work is worth another thread: a few microseconds of it, beside which the handover is cheap. A kernel whose
// steps are dearer or cheaper than these scales them, and says why.
#pragma once

#include <cstdint>

namespace tenon {

/// Multiplications in a matrix product, whose operands are in registers.
inline constexpr int64_t min_thread_work = 1 << 17;

/// Elements that are read from memory for one cheap step each, such as a copy or an addition.
inline constexpr int64_t min_thread_elements = 1 << 14;

}  // namespace tenon
