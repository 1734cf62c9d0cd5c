// Tokens that are found in the text as they are spelt, before it is divided into words.
#pragma once

#include <map>

#include "frontend/text/pattern.hpp"
#include "frontend/text/vocabulary.hpp"

namespace tenon::language {

struct AddedToken {
  std::string content;
  std::string spelling;  ///< what is looked for: the content, normalized if the token is
  bool is_special, is_normalized, is_single_word, takes_space_before, takes_space_after;
};

class AddedTokens {
 public:
  AddedTokens(const Setting& list, const Vocabulary& vocabulary, const Normalizer& normalize);
  AddedTokens(const AddedTokens&) = delete;
  AddedTokens& operator=(const AddedTokens&) = delete;
  ~AddedTokens() = default;

  /// Appends those that are looked for in normalized text, or the others, and has `between` do the text around them.
  void encode(std::string_view utf8, bool is_normalized, Tokens& ids,
              const std::function<void(std::string_view)>& between) const;

  std::map<int64_t, AddedToken> by_id;

 private:
  bool touches_word(std::string_view before, std::string_view after) const;

  Prefixes in_raw_text_, in_normalized_text_;
  Pattern word_character_ = Pattern::regex("[" + word_characters + "]");
};

}  // namespace tenon::language
