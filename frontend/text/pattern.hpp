// What a tokenizer looks for in text: a literal, or a regular expression.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/setting.hpp"

namespace tenon::language {

class Pattern {
 public:
  /// In PCRE2's syntax.
  static Pattern regex(const std::string& expression);
  static Pattern literal(const std::string& characters);
  /// {"String": ...}, or {"Regex": ...} in Oniguruma's syntax unless it names that of Rust's fancy-regex.
  static Pattern read(const Setting& described);

  struct Span {
    size_t begin;
    size_t end;
    bool matches;
  };
  /// The matches and what lies between them, in order.
  std::vector<Span> spans(std::string_view utf8) const;
  bool occurs_in(std::string_view utf8) const;
  std::string replace(std::string_view utf8, std::string_view replacement) const;

 private:
  Pattern(const std::string& expression, uint32_t options);

  std::shared_ptr<void> code_;
};

/// For the inside of a class: the characters of a word.
inline const std::string word_characters = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control})";

}  // namespace tenon::language
