// The sliding window of convolution and pooling, over a batch of channels-last images with any number of axes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tenon {

struct Span {
  int64_t size() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

struct WindowAxis {
  /// The input position that a tap reads at an output position. It may lie in the padding.
  int64_t source(int64_t position, int64_t tap = 0) const { return position * stride - pad_before + tap * dilation; }

  /// The taps that read input positions [low, high).
  Span taps_within(int64_t position, int64_t low, int64_t high) const {
    const int64_t start = source(position);
    const auto taps_before = [&](int64_t limit) {
      const int64_t distance = limit - start;
      return std::clamp<int64_t>(dilation == 1 ? distance : (distance + dilation - 1) / dilation, 0, size);
    };
    return {taps_before(low), taps_before(high)};
  }

  Span taps_inside(int64_t position) const { return taps_within(position, 0, input); }

  int64_t input = 1;
  int64_t output = 1;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;
};

/// An image is a list of rows, which run along its last axis. Pixels and rows are numbered across the whole batch.
class Window {
 public:
  /// Some adjacent output pixels of one row.
  struct Line {
    int64_t first_pixel;     // of the whole row
    Span columns;            // the part to work on
    int64_t image_start;     // the first input pixel of the image
    const int64_t* sources;  // per row of the window: where its input row starts in the image, or -1 in the padding
  };

  Window(int64_t images, std::vector<WindowAxis> axes);

  const std::vector<WindowAxis>& axes() const { return axes_; }
  const WindowAxis& columns() const { return axes_.back(); }
  int64_t images() const { return images_; }
  /// Per image.
  int64_t input_pixels() const { return input_pixels_; }
  int64_t output_pixels() const { return output_rows_ * columns().output; }
  int64_t row_taps() const { return row_taps_; }
  int64_t taps() const { return row_taps_ * columns().size; }

  /// Calls f(line) for each row that output pixels [begin, end) touch.
  template <class F>
  [[gnu::always_inline]] void for_lines(int64_t begin, int64_t end, const F& f) const {
    for (int64_t pixel = begin; pixel < end;) {
      const Line line = line_at(pixel, end);
      f(line);
      pixel += line.columns.size();
    }
  }

  /// Calls f(tap, input pixel) for each tap of an output pixel that lies inside the image.
  template <class F>
  [[gnu::always_inline]] void for_taps(const Line& line, int64_t column, const F& f) const {
    const WindowAxis& axis = columns();
    const Span inside = axis.taps_inside(column);
    for (int64_t row = 0; row < row_taps_; ++row) {
      if (line.sources[row] < 0) continue;
      const int64_t start = line.image_start + line.sources[row] + axis.source(column);
      for (int64_t tap = inside.begin; tap < inside.end; ++tap) f(row * axis.size + tap, start + tap * axis.dilation);
    }
  }

  /// Zeroes some channels of one input image, before windows are added to them.
  template <class T>
  void clear(int64_t image, int64_t channels, Span slab, T* batch) const {
    T* first = batch + image * input_pixels_ * channels;
    const int64_t runs = slab.size() == channels ? 1 : input_pixels_;
    for (int64_t i = 0; i < runs; ++i)
      std::fill_n(first + i * channels + slab.begin, slab.size() * input_pixels_ / runs, T{0});
  }

  /// The row of an output pixel, from that pixel up to at most `end`.
  Line line_at(int64_t pixel, int64_t end) const;

 private:
  int64_t images_;
  std::vector<WindowAxis> axes_;
  int64_t input_pixels_ = 1;
  int64_t output_rows_ = 1;
  int64_t row_taps_ = 1;
  std::vector<int64_t> sources_ = {0};  // [output row][row of the window]
};

}  // namespace tenon
