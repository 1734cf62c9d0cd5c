// The stages of a tokenizer, each read from its part of the file.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/setting.hpp"
#include "tenon/tokenizer.hpp"

namespace tenon::language {

using Strings = std::vector<std::string>;

using Normalizer = std::function<std::string(std::string_view)>;
Normalizer read_normalizer(const Setting& part);

/// A stretch of text that no token reaches out of. It is never empty.
struct Word {
  std::string text;
  bool is_first = false;  ///< it starts where the whole text does
};
/// Appends the words into which it divides one.
using PreTokenizer = std::function<void(const Word&, std::vector<Word>&)>;
/// Of a whole file: its piece_normalizer, its pre_tokenizer, and the spelling of bytes if its model asks for that.
PreTokenizer read_pre_tokenizer(const Setting& file);

/// Turns tokens into pieces of text.
using Detokenizer = std::function<Strings(Strings)>;
/// Of a whole file. A model that spells bytes decodes them itself, whatever the file's decoder is.
Detokenizer read_detokenizer(const Setting& file);

/// A Sequence's members, which are under `key`, or the part itself; nothing if it is absent.
std::vector<Setting> steps_of(const Setting& part, std::string_view key);
/// An entry that must be there.
const Setting& field(const Setting& part, std::string_view key);
bool flag_or(const Setting& flag, bool otherwise);
std::string string_or(const Setting& string, std::string_view otherwise = "");
[[noreturn]] void refuse_type(const Setting& part);

/// Where a Metaspace part puts its character before a word: "always", "first" or "never".
std::string prepend_scheme(const Setting& metaspace);

}  // namespace tenon::language
