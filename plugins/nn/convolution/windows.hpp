// The windows of a block of output pixels, as the left side of a product. Both forms live in the thread's workspace.
#pragma once

#include "plugins/common/product.hpp"
#include "plugins/nn/convolution/methods.hpp"

namespace tenon {

/// The windows of one group's channels, as the rows of a matrix.
Matrix<float> copy_windows(const Convolution& conv, const float* x, int64_t group, Span pixels);

/// Lists where the windows lie, as an IndirectProduct wants it. A segment is one tap; but with few channels it is a row
/// of taps, which is copied if the image's edge cuts it.
class WindowLister {
 public:
  explicit WindowLister(const Convolution& conv);

  const float* const* list(const float* x, Span pixels) const;

  int64_t segments, depth;

 private:
  void list_segments(const float* input, int64_t at, int64_t count, const float** sources, float*& copies) const;

  const Convolution& conv_;
  WindowAxis axis_;
  int64_t run_;  // taps in a segment
};

}  // namespace tenon
