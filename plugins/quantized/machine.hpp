// What the quantized products ask of the processor and its threads.
#pragma once

#include <cstdint>
#include <functional>

#include "plugins/common/window.hpp"

namespace tenon {

/// Whether the vectors of simd_target() can sum products of bytes in one instruction: x86's VNNI, or Arm's dot
/// product. TENON_VNNI=0 says no.
bool has_vnni();

/// A part of a product's result.
struct Share {
  Span rows;
  Span panels;
};

/// Calls f(share, thread) on parts that cover the result. Threads that split the rows each read all weights, so they
/// do so only if each gets `min_rows`. `work` counts the multiplications of the whole product.
void share_out(int64_t rows, int64_t panels, int64_t min_rows, int64_t work,
               const std::function<void(const Share&, int)>& f);

}  // namespace tenon
