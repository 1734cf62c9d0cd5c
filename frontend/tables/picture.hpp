// JPEG and PNG files. As in Pillow's convert("RGB"), transparency is dropped, and colour profiles are not applied.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace tenon::tables {

struct PictureHeader {
  int64_t height = 0;
  int64_t width = 0;
  int orientation = 1;  ///< Exif's, from 1 to 8: how the stored pixels are turned and mirrored for showing
};

struct Picture {
  static constexpr int64_t channels = 4;  ///< red, green, blue, and one that makes a pixel a vector

  int64_t height = 0;
  int64_t width = 0;
  int64_t shrink = 1;  ///< a pixel stands for this many of the file's, each way
  std::unique_ptr<uint8_t[]> bytes;
};

/// Refuses a file or a size past the limits.
PictureHeader read_picture_header(std::string_view file);
/// A JPEG shrinks by up to `most_shrink` as it is decoded, which saves most of the work.
Picture decode_picture(std::string_view file, const PictureHeader& header, double most_shrink);

}  // namespace tenon::tables
