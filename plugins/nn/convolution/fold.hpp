// Copying windows out of channels-last images.
#pragma once

#include <cstddef>

#include "plugins/common/window.hpp"

namespace tenon {

/// Writes the window of each of these output pixels as a row of `patches`: `length` bytes per tap, and zeros for the
/// padding. The pixels of x are `pixel_stride` bytes apart.
void unfold(const Window& window, Span pixels, const std::byte* x, int64_t pixel_stride, int64_t length,
            std::byte* patches, int64_t patch_stride);

}  // namespace tenon
