// The formats that libraries decode. Transparency is dropped, and colour profiles are not applied.
#include <openjpeg.h>
#include <png.h>
#include <tiffio.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <memory>

#include "plugins/common/library.hpp"
#include "plugins/images/image.hpp"

#define TENON_CODEC(name, package, file)                          \
  const Library& name() {                                         \
    static const Library library("the package " package, {file}); \
    return library;                                               \
  }
#define JPEG(function) TENON_IMPORT(jpeg_library, function)
#define PNG(function) TENON_IMPORT(png_library, function)
#define WEBP(function) TENON_IMPORT(webp_library, function)
#define LIBTIFF(function) TENON_IMPORT(tiff_library, function)
#define OPENJPEG(function) TENON_IMPORT(jpeg2000_library, function)

namespace tenon {
namespace {

TENON_CODEC(jpeg_library, "libturbojpeg0", "libturbojpeg.so.0")
TENON_CODEC(png_library, "libpng16-16", "libpng16.so.16")
TENON_CODEC(webp_library, "libwebp7", "libwebp.so.7")
TENON_CODEC(tiff_library, "libtiff6", "libtiff.so.6")
TENON_CODEC(jpeg2000_library, "libopenjp2-7", "libopenjp2.so.7")

template <class T, class Release>
std::unique_ptr<T, Release> owning(T* object, Release release) {
  return {object, release};
}

/// The bytes as a file, for the libraries that read through callbacks.
struct Stream {
  static Stream& of(void* user) { return *static_cast<Stream*>(user); }

  size_t read(void* to, size_t count) {
    const Encoded rest = bytes.subspan(std::min(position, bytes.size()));
    count = std::min(count, rest.size());
    std::copy_n(rest.data(), count, static_cast<uint8_t*>(to));
    position += count;
    return count;
  }

  Encoded bytes;
  size_t position = 0;
  std::string first_error;
};

/// libpng leaves by longjmp, so nothing here has a destructor that it would skip.
template <class F>
void in_libpng(png_struct* png, const F& step) {
  jmp_buf& landing = *PNG(png_set_longjmp_fn)(png, longjmp, sizeof(jmp_buf));
  if (setjmp(landing) != 0) throw Damaged(Stream::of(PNG(png_get_error_ptr)(png)).first_error);
  step();
}

auto open_tiff(Stream& stream) {
  const auto options = owning(LIBTIFF(TIFFOpenOptionsAlloc)(), LIBTIFF(TIFFOpenOptionsFree));
  const auto keep_error = [](TIFF*, void* user, const char*, const char* format, va_list arguments) {
    char message[256];
    std::vsnprintf(message, sizeof message, format, arguments);
    if (user != nullptr && Stream::of(user).first_error.empty()) Stream::of(user).first_error = message;
    return 1;
  };
  LIBTIFF(TIFFOpenOptionsSetErrorHandlerExtR)(options.get(), keep_error, &stream);
  LIBTIFF(TIFFOpenOptionsSetWarningHandlerExtR)(options.get(), keep_error, nullptr);
  LIBTIFF(TIFFOpenOptionsSetMaxSingleMemAlloc)(options.get(), 8 * Image::most_pixels);
  const auto read = [](void* user, void* to, tmsize_t count) { return tmsize_t(Stream::of(user).read(to, count)); };
  const auto write = [](void*, void*, tmsize_t) { return tmsize_t(0); };
  const auto seek = [](void* user, toff_t offset, int whence) -> toff_t {
    Stream& file = Stream::of(user);
    return file.position = offset + (whence == SEEK_CUR ? file.position : whence == SEEK_END ? file.bytes.size() : 0);
  };
  const auto close = [](void*) { return 0; };
  const auto size = [](void* user) -> toff_t { return Stream::of(user).bytes.size(); };
  return owning(LIBTIFF(TIFFClientOpenExt)("image", "rm", &stream, read, write, seek, close, size, nullptr, nullptr,
                                           options.get()),
                LIBTIFF(TIFFClose));
}

auto open_jpeg2000(Stream& stream) {
  auto input = owning(OPENJPEG(opj_stream_default_create)(OPJ_TRUE), OPENJPEG(opj_stream_destroy));
  const auto read = [](void* to, size_t count, void* user) {
    const size_t done = Stream::of(user).read(to, count);
    return done > 0 ? done : SIZE_MAX;
  };
  const auto skip = [](OPJ_OFF_T count, void* user) {
    Stream::of(user).position += count;
    return count;
  };
  const auto seek = [](OPJ_OFF_T position, void* user) {
    Stream::of(user).position = position;
    return OPJ_TRUE;
  };
  OPENJPEG(opj_stream_set_user_data)(input.get(), &stream, nullptr);
  OPENJPEG(opj_stream_set_user_data_length)(input.get(), stream.bytes.size());
  OPENJPEG(opj_stream_set_read_function)(input.get(), read);
  OPENJPEG(opj_stream_set_skip_function)(input.get(), skip);
  OPENJPEG(opj_stream_set_seek_function)(input.get(), seek);
  return input;
}

}  // namespace

Image decode_jpeg(Encoded encoded) {
  const auto decoder = owning(JPEG(tjInitDecompress)(), JPEG(tjDestroy));
  const auto check = [&](int status) {
    if (status != 0) throw Damaged(JPEG(tjGetErrorStr2)(decoder.get()));
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  check(JPEG(tjDecompressHeader3)(decoder.get(), encoded.data(), encoded.size(), &width, &height, &subsampling,
                                  &colours));
  const bool is_ink = colours == TJCS_CMYK || colours == TJCS_YCCK;
  Image image(height, width, is_ink ? 4 : 3);
  const int status = JPEG(tjDecompress2)(decoder.get(), encoded.data(), encoded.size(), image.bytes.data(), width, 0,
                                         height, is_ink ? TJPF_CMYK : TJPF_RGB, TJFLAG_LIMITSCANS);
  // Stray bytes between a file's parts are common, and lose no pixel.
  const bool is_harmless =
      status != 0 && JPEG(tjGetErrorCode)(decoder.get()) == TJERR_WARNING &&
      std::string_view(JPEG(tjGetErrorStr2)(decoder.get())).find("extraneous bytes") != std::string_view::npos;
  if (!is_harmless) check(status);
  // Inks are stored inverted, as the light that each lets through.
  for (size_t at = 0; is_ink && at < image.bytes.size(); at += 4) {
    uint8_t* pixel = &image.bytes[at];
    for (int i = 0; i < 3; ++i) pixel[i] = to_byte(uint64_t{pixel[i]} * pixel[3], uint64_t{255} * 255);
  }
  return image;
}

Image decode_png(Encoded encoded) {
  const auto keep_error = [](png_struct* png, const char* message) {
    Stream::of(PNG(png_get_error_ptr)(png)).first_error = message;
    PNG(png_longjmp)(png, 1);
  };
  const auto read = [](png_struct* png, uint8_t* to, size_t count) {
    if (Stream::of(PNG(png_get_io_ptr)(png)).read(to, count) < count) PNG(png_error)(png, "it is cut short");
  };
  Stream stream{encoded};
  png_struct* png =
      PNG(png_create_read_struct)(PNG_LIBPNG_VER_STRING, &stream, keep_error, [](png_struct*, const char*) {});
  require(png != nullptr, "libpng could not start");
  png_info* info = PNG(png_create_info_struct)(png);
  const auto cleanup = owning(&png, [&](png_struct** made) { PNG(png_destroy_read_struct)(made, &info, nullptr); });
  in_libpng(png, [&] {
    PNG(png_set_read_fn)(png, &stream, read);
    PNG(png_read_info)(png, info);
  });
  Image image(PNG(png_get_image_height)(png, info), PNG(png_get_image_width)(png, info));
  in_libpng(png, [&] {
    PNG(png_set_expand)(png);
    PNG(png_set_strip_16)(png);
    PNG(png_set_strip_alpha)(png);
    PNG(png_set_gray_to_rgb)(png);
    for (int passes = PNG(png_set_interlace_handling)(png); passes > 0; --passes) {
      for (int64_t row = 0; row < image.height; ++row) PNG(png_read_row)(png, image.pixel(row), nullptr);
    }
  });
  return image;
}

Image decode_webp(Encoded encoded) {
  WebPBitstreamFeatures features;
  const auto status =
      WEBP(WebPGetFeaturesInternal)(encoded.data(), encoded.size(), &features, WEBP_DECODER_ABI_VERSION);
  require_intact(status == VP8_STATUS_OK, "its header is not valid");
  require(features.has_animation == 0, "animated WebP files are not supported");
  Image image(features.height, features.width);
  const uint8_t* decoded = WEBP(WebPDecodeRGBInto)(encoded.data(), encoded.size(), image.bytes.data(),
                                                   image.bytes.size(), 3 * features.width);
  require_intact(decoded != nullptr, "its pixels are not valid, or cut short");
  return image;
}

Image decode_tiff(Encoded encoded) {
  Stream stream{encoded};
  const auto tiff = open_tiff(stream);
  require_intact(tiff != nullptr, stream.first_error);
  char reason[1024] = {};
  require(LIBTIFF(TIFFRGBAImageOK)(tiff.get(), reason) != 0, "this kind of TIFF file is not supported: ", reason);
  uint32_t width = 0;
  uint32_t height = 0;
  LIBTIFF(TIFFGetField)(tiff.get(), TIFFTAG_IMAGEWIDTH, &width);
  LIBTIFF(TIFFGetField)(tiff.get(), TIFFTAG_IMAGELENGTH, &height);
  // Otherwise the library multiplies the colours by their opacity.
  uint16_t extra_count = 0;
  const uint16_t* extras = nullptr;
  if (LIBTIFF(TIFFGetField)(tiff.get(), TIFFTAG_EXTRASAMPLES, &extra_count, &extras) != 0 && extra_count == 1) {
    const uint16_t multiplied = EXTRASAMPLE_ASSOCALPHA;
    LIBTIFF(TIFFSetField)(tiff.get(), TIFFTAG_EXTRASAMPLES, 1, &multiplied);
  }
  Image image(height, width, 4);
  auto* pixels = reinterpret_cast<uint32_t*>(image.bytes.data());
  const int is_read = LIBTIFF(TIFFReadRGBAImageOriented)(tiff.get(), width, height, pixels, ORIENTATION_TOPLEFT, 1);
  require_intact(is_read != 0, stream.first_error);
  return image;
}

Image decode_jpeg2000(Encoded encoded) {
  Stream stream{encoded};
  const auto input = open_jpeg2000(stream);
  const OPJ_CODEC_FORMAT container = encoded[0] == 0 ? OPJ_CODEC_JP2 : OPJ_CODEC_J2K;
  const auto codec = owning(OPENJPEG(opj_create_decompress)(container), OPENJPEG(opj_destroy_codec));
  const auto keep_error = [](const char* message, void* user) {
    if (Stream::of(user).first_error.empty()) Stream::of(user).first_error = message;
  };
  OPENJPEG(opj_set_error_handler)(codec.get(), keep_error, &stream);
  opj_dparameters_t parameters;
  OPENJPEG(opj_set_default_decoder_parameters)(&parameters);
  OPENJPEG(opj_setup_decoder)(codec.get(), &parameters);
  opj_image_t* planes = nullptr;
  const bool has_header = OPENJPEG(opj_read_header)(input.get(), codec.get(), &planes) != 0;
  const auto cleanup = owning(planes, OPENJPEG(opj_image_destroy));
  require_intact(has_header, stream.first_error);
  require(planes->numcomps <= 4, "the JPEG 2000 file has ", planes->numcomps, " channels, but at most 4 are supported");
  Image image(planes->y1 - planes->y0, planes->x1 - planes->x0);
  require_intact(OPENJPEG(opj_decode)(codec.get(), input.get(), planes) != 0, stream.first_error);
  require(planes->color_space <= OPJ_CLRSPC_GRAY, "JPEG 2000 files in YCC or CMYK are not supported");

  for (int channel = 0; channel < 3; ++channel) {
    const opj_image_comp_t& plane = planes->comps[planes->numcomps < 3 ? 0 : channel];
    require(plane.w == image.width && plane.h == image.height, "subsampled JPEG 2000 files are not supported");
    require_intact(plane.data != nullptr && plane.prec > 0 && plane.prec < 32, "a channel is not valid");
    const int64_t greatest = (int64_t{1} << plane.prec) - 1;
    const int64_t shift = plane.sgnd != 0 ? (greatest + 1) / 2 : 0;
    for (int64_t i = 0; i < image.height * image.width; ++i) {
      image.bytes[3 * i + channel] = to_byte(std::clamp<int64_t>(plane.data[i] + shift, 0, greatest), greatest);
    }
  }
  return image;
}

}  // namespace tenon
