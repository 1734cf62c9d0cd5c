#include "frontend/tables/picture.hpp"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>

#include "frontend/tables/codec.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon::tables {
namespace {

constexpr Codec turbojpeg{"libturbojpeg.so.0", "libturbojpeg0"};
constexpr Codec libpng{"libpng16.so.16", "libpng16-16"};

constexpr int64_t max_pixels = int64_t{1} << 27;
constexpr size_t max_picture_bytes = size_t{512} << 20;
constexpr int64_t most_jpeg_shrink = 8;

bool is_jpeg(std::string_view file) { return file.starts_with("\xFF\xD8\xFF"); }

/// 0 past the end.
size_t integer_at(std::string_view bytes, size_t offset, size_t size, bool big_endian = true) {
  if (offset + size > bytes.size()) return 0;
  size_t value = 0;
  for (size_t i = 0; i < size; ++i) {
    value = value << 8 | static_cast<uint8_t>(bytes[offset + (big_endian ? i : size - 1 - i)]);
  }
  return value;
}

/// Exif data is a TIFF file, whose first directory has entries of 12 bytes: a tag, a type, a count and a value.
int orientation_in_exif(std::string_view tiff) {
  constexpr size_t orientation_tag = 0x112;
  const bool big_endian = tiff.starts_with("MM");
  const size_t directory = integer_at(tiff, 4, 4, big_endian);
  for (size_t i = 0; i < integer_at(tiff, directory, 2, big_endian); ++i) {
    const size_t entry = directory + 2 + 12 * i;
    const size_t value = integer_at(tiff, entry + 8, 2, big_endian);
    if (integer_at(tiff, entry, 2, big_endian) == orientation_tag && value >= 1 && value <= 8)
      return static_cast<int>(value);
  }
  return 1;
}

/// Looks through the segments at the file's start, each of which has a marker and a length.
int jpeg_orientation(std::string_view file) {
  constexpr size_t first_application_marker = 0xFFE0;
  constexpr std::string_view exif("Exif\0\0", 6);
  for (size_t at = 2; integer_at(file, at, 2) >= first_application_marker && at + 4 <= file.size();) {
    const size_t length = integer_at(file, at + 2, 2);
    const std::string_view segment = file.substr(at + 4, length);
    if (segment.starts_with(exif)) return orientation_in_exif(segment.substr(exif.size()));
    at += 2 + length;
  }
  return 1;
}

Picture blank_picture(const PictureHeader& header, int64_t shrink) {
  Picture picture{ceil_div(header.height, shrink), ceil_div(header.width, shrink), shrink};
  picture.bytes = std::make_unique_for_overwrite<uint8_t[]>(picture.height * picture.width * Picture::channels);
  return picture;
}

class JpegReader {
 public:
  explicit JpegReader(std::string_view file)
      : bytes_(reinterpret_cast<const uint8_t*>(file.data())),
        size_(file.size()),
        decoder_(TENON_FROM(turbojpeg, tjInitDecompress)(), TENON_FROM(turbojpeg, tjDestroy)) {
    int subsampling = 0;
    check(TENON_FROM(turbojpeg, tjDecompressHeader3)(decoder_.get(), bytes_, size_, &width, &height, &subsampling,
                                                     &colours_));
  }

  void decode(Picture& picture) const {
    const bool is_ink = colours_ == TJCS_CMYK || colours_ == TJCS_YCCK;
    check(TENON_FROM(turbojpeg, tjDecompress2)(
        decoder_.get(), bytes_, size_, picture.bytes.get(), static_cast<int>(picture.width),
        static_cast<int>(picture.width * Picture::channels), static_cast<int>(picture.height),
        is_ink ? TJPF_CMYK : TJPF_RGBX, TJFLAG_LIMITSCANS));
    if (!is_ink) return;
    // Each ink is stored inverted, so a colour is the product of its own and the black's.
    for (int64_t i = 0; i < picture.height * picture.width; ++i) {
      uint8_t* inks = &picture.bytes[i * Picture::channels];
      std::transform(inks, inks + 3, inks, [&](int ink) { return (ink * inks[3] + 127) / 255; });
    }
  }

  int height = 0;
  int width = 0;

 private:
  /// Of the warnings, only those about the compressed pixels mean that some are lost.
  void check(int status) const {
    if (status == 0) return;
    const bool is_warning = TENON_FROM(turbojpeg, tjGetErrorCode)(decoder_.get()) == TJERR_WARNING;
    const std::string message = TENON_FROM(turbojpeg, tjGetErrorStr2)(decoder_.get());
    const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
    const bool loses_pixels = (says("Corrupt") && !says("extraneous")) || says("Premature");
    require(is_warning && !loses_pixels, "the JPEG is damaged: ", message);
  }

  const uint8_t* bytes_;
  size_t size_;
  std::unique_ptr<void, int (*)(tjhandle)> decoder_;
  int colours_ = 0;
};

class PngReader {
 public:
  explicit PngReader(std::string_view file) : rest_(file) {
    const auto on_error = [](png_struct* png, const char* message) {
      static_cast<PngReader*>(TENON_FROM(libpng, png_get_error_ptr)(png))->error_ = message;
      TENON_FROM(libpng, png_longjmp)(png, 1);
    };
    png_ = TENON_FROM(libpng, png_create_read_struct)(PNG_LIBPNG_VER_STRING, this, on_error,
                                                      [](png_struct*, const char*) {});
    require(png_ != nullptr, "libpng could not start");
    info_ = TENON_FROM(libpng, png_create_info_struct)(png_);
  }
  PngReader(const PngReader&) = delete;
  ~PngReader() { TENON_FROM(libpng, png_destroy_read_struct)(&png_, &info_, nullptr); }

  /// An error returns here by longjmp, so nothing after setjmp may have a destructor.
  void decode(Picture& picture) {
    if (setjmp(*TENON_FROM(libpng, png_set_longjmp_fn)(png_, longjmp, sizeof(jmp_buf))) != 0)
      fail("the PNG is damaged: ", error_);
    TENON_FROM(libpng, png_set_read_fn)(png_, this, read);
    TENON_FROM(libpng, png_read_info)(png_, info_);
    TENON_FROM(libpng, png_set_expand)(png_);
    TENON_FROM(libpng, png_set_scale_16)(png_);
    TENON_FROM(libpng, png_set_gray_to_rgb)(png_);
    TENON_FROM(libpng, png_set_filler)(png_, 0, PNG_FILLER_AFTER);
    const int passes = TENON_FROM(libpng, png_set_interlace_handling)(png_);
    TENON_FROM(libpng, png_read_update_info)(png_, info_);
    const size_t row_bytes = picture.width * Picture::channels;
    require(TENON_FROM(libpng, png_get_rowbytes)(png_, info_) == row_bytes,
            "the PNG is damaged: its header is not valid");
    for (int64_t row = 0; row < passes * picture.height; ++row) {
      TENON_FROM(libpng, png_read_row)(png_, &picture.bytes[row % picture.height * row_bytes], nullptr);
    }
  }

 private:
  static void read(png_struct* png, uint8_t* to, size_t count) {
    std::string_view& rest = static_cast<PngReader*>(TENON_FROM(libpng, png_get_io_ptr)(png))->rest_;
    if (rest.size() < count) TENON_FROM(libpng, png_error)(png, "it is cut short");
    std::copy_n(rest.data(), count, to);
    rest.remove_prefix(count);
  }

  std::string_view rest_;
  std::string error_;
  png_struct* png_;
  png_info* info_;
};

}  // namespace

PictureHeader read_picture_header(std::string_view file) {
  require(file.size() <= max_picture_bytes, "it is larger than the limit of ", max_picture_bytes >> 20, " MiB");
  PictureHeader header;
  if (is_jpeg(file)) {
    const JpegReader jpeg(file);
    header = {jpeg.height, jpeg.width, jpeg_orientation(file)};
  } else {
    require(file.starts_with("\x89PNG\r\n\x1A\n"),
            file.empty() ? "the file is empty" : "it is neither a JPEG nor a PNG");
    require(file.size() > 24 && file.substr(12, 4) == "IHDR", "the PNG is damaged: it has no header");
    header.width = static_cast<int64_t>(integer_at(file, 16, 4));
    header.height = static_cast<int64_t>(integer_at(file, 20, 4));
  }
  require(header.height > 0 && header.width > 0, "it has no pixels");
  require(header.height <= max_pixels / header.width, "it has ", header.width, " x ", header.height,
          " pixels, which is more than the limit of ", max_pixels);
  return header;
}

Picture decode_picture(std::string_view file, const PictureHeader& header, double most_shrink) {
  int64_t shrink = 1;
  while (is_jpeg(file) && shrink < most_jpeg_shrink && static_cast<double>(2 * shrink) <= most_shrink) shrink *= 2;
  Picture picture = blank_picture(header, shrink);
  if (is_jpeg(file)) {
    JpegReader(file).decode(picture);
  } else {
    PngReader(file).decode(picture);
  }
  return picture;
}

}  // namespace tenon::tables
