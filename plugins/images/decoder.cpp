// ImageDecoder, which tells the formats apart by their first bytes.
#include "plugins/images/image.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

using namespace std::string_view_literals;

struct Format {
  const char* name;
  std::string_view start;
  Image (*decode)(Encoded);
};

constexpr Format formats[] = {{"JPEG", "\xFF\xD8\xFF", decode_jpeg},
                              {"PNG", "\x89PNG", decode_png},
                              {"WebP", "RIFF", decode_webp},
                              {"TIFF", "II", decode_tiff},
                              {"TIFF", "MM", decode_tiff},
                              {"JPEG 2000", "\0\0\0\x0CjP  "sv, decode_jpeg2000},
                              {"JPEG 2000", "\xFF\x4F\xFF\x51", decode_jpeg2000},
                              {"BMP", "BM", decode_bmp},
                              {"PNM", "P", decode_pnm}};

/// ONNX asks for an empty result if the bytes cannot be decoded, so the reason is only a warning.
std::optional<Image> decode(TensorView stream) {
  const std::string_view chars(stream.raw<const char>(), stream.bytes());
  for (const Format& format : formats) {
    if (!chars.starts_with(format.start)) continue;
    try {
      return format.decode({stream.data<const uint8_t>(), stream.bytes()});
    } catch (const Damaged& damage) {
      log_warning(text("ImageDecoder gives an empty image for a damaged ", format.name, " file: ", damage.what()));
      return std::nullopt;
    }
  }
  log_warning("ImageDecoder gives an empty image, since the bytes are in none of its formats");
  return std::nullopt;
}

/// 0.299 red + 0.587 green + 0.114 blue, as in ITU-R BT.601, in units of 2^-16.
uint8_t luma(const uint8_t* rgb) { return (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 0x8000) >> 16; }

int64_t channel_count(const AttributeReader& node) {
  return node.attribute<std::string_view>("pixel_format") == "Grayscale" ? 1 : 3;
}

void infer_image(Infer& c) {
  c.dims(0, "encoded_stream", 1);
  c.set(0, {Dim(), Dim(), channel_count(c)});
}

void run_decoder(Call& call) {
  const int64_t channels = channel_count(call);
  const std::optional<Image> image = decode(call.input(0));
  auto* y = call.allocate(0, {image ? image->height : 0, image ? image->width : 0, channels}).data<uint8_t>();
  if (!image) return;
  const int red = call.attribute<std::string_view>("pixel_format") == "BGR" ? 2 : 0;
  const int64_t step = image->pixel_size;
  const uint8_t* const end = image->bytes.data() + image->bytes.size();
  for (const uint8_t* pixel = image->bytes.data(); pixel < end; pixel += step, y += channels) {
    if (channels == 1) {
      *y = luma(pixel);
    } else {
      y[red] = pixel[0];
      y[1] = pixel[1];
      y[2 - red] = pixel[2];
    }
  }
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ImageDecoder", 20)
      .doc(
          "Decodes a JPEG, PNG, WebP, TIFF, JPEG 2000, BMP or PNM file, of up to 2^27 pixels, to [height, width, "
          "channels].")
      .input("encoded_stream", DType::uint8)
      .output("image", DType::uint8)
      .choice("pixel_format", {"RGB", "BGR", "Grayscale"})
      .shape(infer_image)
      .kernel(DType::uint8, run_decoder)
      .example("[10]{80, 49, 32, 50, 32, 49, 32, 49, 32, 48}");
}

}  // namespace tenon
