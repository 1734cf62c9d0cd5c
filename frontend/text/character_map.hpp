#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tenon::language {

/// SentencePiece's compiled rules of normalization: a double-array trie, whose leaves point into a list of strings.
class CharacterMap {
 public:
  explicit CharacterMap(std::string_view base64);

  std::string operator()(std::string_view utf8) const;

 private:
  /// What the shortest rule that matches the start of `key` gives.
  std::optional<std::string_view> look_up(std::string_view key) const;
  void map_grapheme(std::string_view grapheme, std::string& mapped) const;
  uint32_t unit(size_t index) const;

  std::vector<uint32_t> units_;
  std::string replacements_;  // each ends with a 0
};

}  // namespace tenon::language
