// A decoded image, and the decoder of each format.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tenon/sdk/error.hpp"

namespace tenon {

using Encoded = std::span<const uint8_t>;

/// The bytes are no whole image. Any other error, such as a missing library, fails the run.
struct Damaged : Error {
  using Error::Error;
};

template <class... Parts>
void require_intact(bool condition, const Parts&... parts) {
  if (!condition) throw Damaged(text(parts...));
}

/// Rows of pixels from the top down. A pixel starts with its red, green and blue bytes.
struct Image {
  static constexpr int64_t most_pixels = int64_t{1} << 27;

  /// A size over the limit is an error, before the memory is taken.
  Image(int64_t rows, int64_t columns, int64_t bytes_per_pixel = 3)
      : height(rows), width(columns), pixel_size(bytes_per_pixel) {
    require_intact(height > 0 && width > 0, "its size is ", width, " x ", height);
    require(width <= most_pixels / height, "the image has ", width, " x ", height, " pixels, over the limit of ",
            most_pixels);
    bytes.resize(height * width * pixel_size);
  }

  uint8_t* pixel(int64_t row, int64_t column = 0) { return &bytes[(row * width + column) * pixel_size]; }

  int64_t height;
  int64_t width;
  int64_t pixel_size;
  std::vector<uint8_t> bytes;
};

/// A sample from 0 to `greatest` as one from 0 to 255.
inline uint8_t to_byte(uint64_t sample, uint64_t greatest) { return (sample * 255 + greatest / 2) / greatest; }

Image decode_jpeg(Encoded encoded);
Image decode_png(Encoded encoded);
Image decode_webp(Encoded encoded);
Image decode_tiff(Encoded encoded);
Image decode_jpeg2000(Encoded encoded);
Image decode_bmp(Encoded encoded);
Image decode_pnm(Encoded encoded);

}  // namespace tenon
