// Characters of UTF-8 text. Unless a function says otherwise, its text is valid.
#pragma once

#include <string>
#include <string_view>

namespace tenon::language {

inline constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

/// How many of the first bytes, which may be any, are valid UTF-8.
size_t valid_length(std::string_view bytes);
/// Any bytes, with U+FFFD for each longest part of a character that is not whole.
std::string repaired(std::string_view bytes);

/// The bytes of the character that starts with this one.
inline size_t character_size(char first) {
  const auto byte = static_cast<unsigned char>(first);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}
inline bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; }
/// Both need some text.
std::string_view first_character(std::string_view utf8);
std::string_view last_character(std::string_view utf8);

std::u32string code_points(std::string_view utf8);
std::string to_utf8(std::u32string_view points);

bool is_white_space(char32_t point);
std::string_view without_leading_space(std::string_view utf8);
std::string_view without_trailing_space(std::string_view utf8);

/// The printable character that stands for a byte in a byte-level vocabulary.
char32_t byte_as_character(unsigned char byte);

}  // namespace tenon::language
