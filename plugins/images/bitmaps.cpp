// The formats that hold their pixels plainly: Windows' BMP, and Netpbm's PBM, PGM and PPM.
#include <algorithm>
#include <bit>
#include <cstdlib>

#include "plugins/images/image.hpp"

namespace tenon {
namespace {

uint32_t little_endian(Encoded bytes, int64_t at, int64_t count) {
  require_intact(at + count <= std::ssize(bytes), "it is cut short");
  uint32_t number = 0;
  while (count-- > 0) number = number << 8 | bytes[at + count];
  return number;
}

/// Sample `index` of a row that starts at byte `at`, from each byte's high bits down.
uint32_t packed_sample(Encoded bytes, int64_t at, int64_t index, int64_t bits) {
  return little_endian(bytes, at + index * bits / 8, 1) >> (8 - bits - index * bits % 8) & ((1U << bits) - 1);
}

/// Netpbm's header, and the samples of its text formats.
struct Words {
  static bool is_digit(uint32_t letter) { return letter >= '0' && letter <= '9'; }

  uint32_t number(int most_digits = 9) {
    for (bool in_comment = false; in_comment || !is_digit(little_endian(bytes, at, 1)); ++at) {
      const uint32_t letter = little_endian(bytes, at, 1);
      in_comment = letter == '#' || (in_comment && letter != '\n' && letter != '\r');
      require_intact(in_comment || letter <= ' ', "a number is expected at byte ", at);
    }
    uint32_t value = 0;
    for (; most_digits > 0 && at < std::ssize(bytes) && is_digit(bytes[at]); --most_digits)
      value = value * 10 + bytes[at++] - '0';
    return value;
  }

  Encoded bytes;
  int64_t at;
};

}  // namespace

Image decode_bmp(Encoded encoded) {
  constexpr uint32_t plain = 0;
  constexpr uint32_t masked = 3;
  const auto field = [&](int64_t at, int64_t bytes) { return little_endian(encoded, at, bytes); };
  const int64_t header_end = 14 + int64_t{field(14, 4)};
  const bool is_os2 = header_end == 26;
  const int64_t width = is_os2 ? int64_t{field(18, 2)} : static_cast<int32_t>(field(18, 4));
  const int64_t height =
      is_os2 ? int64_t{field(20, 2)} : static_cast<int32_t>(field(22, 4));  // negative from the top down
  const int64_t bits = field(is_os2 ? 24 : 28, 2);
  const uint32_t compression = is_os2 ? plain : field(30, 4);
  require_intact(bits == 24 || (bits <= 32 && std::has_single_bit<uint32_t>(bits)), "its pixels have ", bits, " bits");
  require(compression == plain || compression == masked, "compressed BMP files are not supported");

  uint32_t masks[3];
  for (int i = 0; i < 3; ++i) {
    masks[i] = compression == masked ? field(54 + 4 * i, 4) : bits == 16 ? 0x7C00U >> 5 * i : 0xFF0000U >> 8 * i;
    require_intact(masks[i] != 0, "a colour has no bits");
  }
  Image image(std::abs(height), width);
  for (int64_t row = 0; row < image.height; ++row) {
    const int64_t start = field(10, 4) + (height < 0 ? row : height - 1 - row) * ((width * bits + 31) / 32 * 4);
    for (int64_t column = 0; column < width; ++column) {
      const uint32_t colour =
          bits > 8 ? field(start + column * bits / 8, bits / 8)
                   : field(header_end + int64_t{packed_sample(encoded, start, column, bits)} * (is_os2 ? 3 : 4), 3);
      for (int i = 0; i < 3; ++i) image.pixel(row, column)[i] = to_byte(colour & masks[i], masks[i]);
    }
  }
  return image;
}

Image decode_pnm(Encoded encoded) {
  const uint32_t kind = little_endian(encoded, 1, 1) - '1';
  require_intact(kind < 6, "it starts with none of P1 to P6");
  const bool is_text = kind < 3;
  const bool is_bitmap = kind % 3 == 0;  // in which 1 is black
  const bool is_colour = kind % 3 == 2;
  Words words{encoded, 2};
  const int64_t width = words.number();
  const int64_t height = words.number();
  const uint32_t greatest = is_bitmap ? 1 : words.number();
  require_intact(greatest > 0 && greatest <= UINT16_MAX, "its greatest sample is ", greatest);

  const int64_t start = words.at + 1;
  int64_t next = start;
  const auto read_sample = [&](int64_t row, int64_t column) {
    if (is_bitmap)
      return 1 - (is_text ? words.number(1) : packed_sample(encoded, start + row * ((width + 7) / 8), column, 1));
    if (is_text) return words.number();
    const uint32_t first = little_endian(encoded, next++, 1);
    return greatest > UINT8_MAX ? first << 8 | little_endian(encoded, next++, 1) : first;
  };
  Image image(height, width);
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      uint8_t* pixel = image.pixel(row, column);
      for (int i = 0; i < 3; ++i) {
        pixel[i] = is_colour || i == 0 ? to_byte(std::min(read_sample(row, column), greatest), greatest) : pixel[0];
      }
    }
  }
  return image;
}

}  // namespace tenon
