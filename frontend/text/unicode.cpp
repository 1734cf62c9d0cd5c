#include "frontend/text/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>

namespace tenon::language {
namespace {

/// The size of the first character, or a negative number if it is not valid.
ptrdiff_t read_character(std::string_view bytes, utf8proc_int32_t& point) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &point);
}

/// How many bytes of an invalid character could have begun a valid one; at least 1.
size_t broken_size(std::string_view bytes) {
  const size_t whole = character_size(bytes[0]);
  for (size_t size = std::min(whole - 1, bytes.size()); size > 1; --size) {
    std::string completed(bytes.substr(0, size));
    completed.resize(whole, '\x80');
    if (valid_length(completed) == whole) return size;
  }
  return 1;
}

}  // namespace

size_t valid_length(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    utf8proc_int32_t point = 0;
    const ptrdiff_t size = read_character(bytes.substr(length), point);
    if (size < 0) break;
    length += size;
  }
  return length;
}

std::string repaired(std::string_view bytes) {
  std::string utf8;
  while (true) {
    const size_t length = valid_length(bytes);
    utf8 += bytes.substr(0, length);
    bytes.remove_prefix(length);
    if (bytes.empty()) return utf8;
    utf8 += replacement_character;
    bytes.remove_prefix(broken_size(bytes));
  }
}

std::string_view first_character(std::string_view utf8) { return utf8.substr(0, character_size(utf8[0])); }

std::string_view last_character(std::string_view utf8) {
  size_t start = utf8.size() - 1;
  while (!starts_character(utf8[start])) --start;
  return utf8.substr(start);
}

std::u32string code_points(std::string_view utf8) {
  std::u32string points;
  while (!utf8.empty()) {
    utf8proc_int32_t point = 0;
    read_character(utf8, point);
    points += static_cast<char32_t>(point);
    utf8.remove_prefix(first_character(utf8).size());
  }
  return points;
}

std::string to_utf8(std::u32string_view points) {
  std::string utf8;
  for (const char32_t point : points) {
    utf8proc_uint8_t bytes[4];
    const ptrdiff_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(point), bytes);
    utf8.append(reinterpret_cast<const char*>(bytes), size);
  }
  return utf8;
}

bool is_white_space(char32_t point) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(point));
  const bool separates = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
  return separates || (point >= '\t' && point <= '\r') || point == 0x85;
}

std::string_view without_leading_space(std::string_view utf8) {
  while (!utf8.empty() && is_white_space(code_points(first_character(utf8))[0])) {
    utf8.remove_prefix(first_character(utf8).size());
  }
  return utf8;
}

std::string_view without_trailing_space(std::string_view utf8) {
  while (!utf8.empty() && is_white_space(code_points(last_character(utf8))[0])) {
    utf8.remove_suffix(last_character(utf8).size());
  }
  return utf8;
}

/// Latin-1's visible characters stand for themselves. The other 68 bytes are numbered from U+0100 on.
char32_t byte_as_character(unsigned char byte) {
  if (byte <= 0x20) return 0x100 + byte;
  if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
  return byte == 0xAD ? 0x143 : byte;
}

}  // namespace tenon::language
