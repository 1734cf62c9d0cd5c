#include "frontend/text/character_map.hpp"

#include <utf8proc.h>

#include <cstring>

#include "frontend/text/unicode.hpp"
#include "tenon/sdk/error.hpp"

namespace tenon::language {
namespace {

constexpr const char* damaged_map = "the normalizer's precompiled_charsmap is damaged";

std::string from_base64(std::string_view digits) {
  constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  size_t bits = 0;
  int count = 0;
  for (const char digit : digits.substr(0, digits.find('='))) {
    const size_t value = alphabet.find(digit);
    require(value != std::string_view::npos, damaged_map);
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

}  // namespace

CharacterMap::CharacterMap(std::string_view base64) {
  const std::string bytes = from_base64(base64);
  uint32_t trie_bytes = 0;
  require(bytes.size() >= sizeof trie_bytes, damaged_map);
  std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  require(trie_bytes > 0 && trie_bytes % 4 == 0 && trie_bytes <= bytes.size() - sizeof trie_bytes, damaged_map);
  units_.resize(trie_bytes / 4);
  std::memcpy(units_.data(), bytes.data() + sizeof trie_bytes, trie_bytes);
  replacements_ = bytes.substr(sizeof trie_bytes + trie_bytes);
  require(valid_length(replacements_) == replacements_.size(), damaged_map);
}

uint32_t CharacterMap::unit(size_t index) const {
  require(index < units_.size(), damaged_map);
  return units_[index];
}

std::optional<std::string_view> CharacterMap::look_up(std::string_view key) const {
  // A unit has its label in bits 0 to 7, and in bit 8 whether it has a leaf. Bits 10 to 30 lead to its children, and
  // count in steps of 256 if bit 9 is set. A leaf has bit 31 set, and its value in the others.
  constexpr uint32_t is_leaf = 1U << 31;
  const auto children = [](uint32_t bits) { return bits >> 10 << ((bits & 0x200) != 0 ? 8 : 0); };
  size_t node = children(unit(0));
  for (const char byte : key) {
    const auto label = static_cast<unsigned char>(byte);
    node ^= label;
    const uint32_t bits = unit(node);
    if (label == 0 || (bits & (is_leaf | 0xFF)) != label) break;
    node ^= children(bits);
    if ((bits & 0x100) == 0) continue;
    const size_t start = unit(node) & ~is_leaf;
    require(start < replacements_.size() && starts_character(replacements_[start]), damaged_map);
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

/// As in `tokenizers`, a short grapheme is replaced whole, and any other one character at a time.
void CharacterMap::map_grapheme(std::string_view grapheme, std::string& mapped) const {
  constexpr size_t longest_whole = 5;
  if (const auto whole = grapheme.size() <= longest_whole ? look_up(grapheme) : std::nullopt) {
    mapped += *whole;
    return;
  }
  while (!grapheme.empty()) {
    const std::string_view character = first_character(grapheme);
    mapped += look_up(character).value_or(character);
    grapheme.remove_prefix(character.size());
  }
}

std::string CharacterMap::operator()(std::string_view utf8) const {
  const std::u32string points = code_points(utf8);
  std::string mapped;
  utf8proc_int32_t state = 0;
  size_t begin = 0;
  size_t end = 0;
  for (size_t i = 0; i < points.size(); ++i) {
    end += character_size(utf8[end]);
    const auto here = static_cast<utf8proc_int32_t>(points[i]);
    const auto next = static_cast<utf8proc_int32_t>(points[i + 1]);  // 0 after the last, before which all break
    if (!utf8proc_grapheme_break_stateful(here, next, &state)) continue;
    map_grapheme(utf8.substr(begin, end - begin), mapped);
    begin = end;
    state = 0;
  }
  return mapped;
}

}  // namespace tenon::language
