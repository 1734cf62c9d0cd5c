// Dividing text into words.
#include <algorithm>

#include "frontend/text/parts.hpp"
#include "frontend/text/pattern.hpp"
#include "frontend/text/unicode.hpp"

namespace tenon::language {
namespace {

using Words = std::vector<Word>;

/// What becomes of a match, in the order of the file's names for it.
enum class Delimiter { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Delimiter read_delimiter(const Setting& behavior) {
  const Strings names = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
  const auto found = std::ranges::find(names, string_or(behavior, "Isolated"));
  if (found == names.end()) behavior.refuse("'" + behavior.as_string() + "' is not supported");
  return static_cast<Delimiter>(found - names.begin());
}

/// Whether two neighbouring spans make one word, given which of them match.
bool joins(Delimiter delimiter, bool left, bool right) {
  if (delimiter == Delimiter::merged_with_previous) return !left && right;
  if (delimiter == Delimiter::merged_with_next) return left && !right;
  return delimiter == Delimiter::contiguous && left == right;
}

PreTokenizer splitter(const Pattern& pattern, Delimiter delimiter, bool inverted = false) {
  return [=](const Word& word, Words& words) {
    const std::vector<Pattern::Span> spans = pattern.spans(word.text);
    size_t begin = 0;
    for (size_t i = 0; i < spans.size(); ++i) {
      const bool matches = spans[i].matches != inverted;
      if (i + 1 < spans.size() && joins(delimiter, matches, spans[i + 1].matches != inverted)) continue;
      const bool is_kept = spans[i].end > begin && !(matches && delimiter == Delimiter::removed);
      if (is_kept) words.push_back({word.text.substr(begin, spans[i].end - begin), word.is_first && begin == 0});
      begin = spans[i].end;
    }
  };
}

PreTokenizer one_after_another(std::vector<PreTokenizer> steps) {
  return [steps = std::move(steps)](const Word& whole, Words& result) {
    Words words = {whole};
    for (const PreTokenizer& step : steps) {
      Words finer;
      for (const Word& word : words) step(word, finer);
      words = std::move(finer);
    }
    std::ranges::move(words, std::back_inserter(result));
  };
}

PreTokenizer at_spaces() { return splitter(Pattern::regex(R"(\p{White_Space}+)"), Delimiter::removed); }

PreTokenizer at_punctuation(Delimiter delimiter) { return splitter(Pattern::regex(R"([\p{P}$+<=>^`|~])"), delimiter); }

void add_prefix_space(const Word& word, Words& words) {
  words.push_back({word.text.starts_with(' ') ? word.text : " " + word.text, word.is_first});
}

void spell_bytes(const Word& word, Words& words) {
  std::u32string points;
  for (const char byte : word.text) points += byte_as_character(byte);
  words.push_back({to_utf8(points), word.is_first});
}

PreTokenizer byte_level(const Setting& part) {
  std::vector<PreTokenizer> steps;
  if (field(part, "add_prefix_space").as_boolean()) steps.emplace_back(add_prefix_space);
  if (flag_or(part["use_regex"], true)) {
    // GPT-2's words: a contraction, a run of one kind after an optional space, or spaces but for the last.
    const char* words = R"('(?:[stmd]|re|ve|ll)| ?(?:\p{L}+|\p{N}+|[^\p{White_Space}\p{L}\p{N}]+))"
                        R"(|\p{White_Space}+(?!\P{White_Space})|\p{White_Space}+)";
    steps.push_back(splitter(Pattern::regex(words), Delimiter::isolated));
  }
  steps.emplace_back(spell_bytes);
  return one_after_another(std::move(steps));
}

/// Puts a mark in the place of each space. If it `merges_spaces`, one stands for any white space between two words.
PreTokenizer space_marker(const Setting& part, bool merges_spaces) {
  const std::string mark = field(part, "replacement").as_string();
  const std::string scheme = prepend_scheme(part);
  if (code_points(mark).size() != 1) part["replacement"].refuse("expected one character");
  return [=, space = Pattern::literal(" "), divide = at_spaces()](const Word& word, Words& words) {
    Words parts;
    if (merges_spaces) {
      divide(word, parts);
    } else {
      parts.push_back({space.replace(word.text, mark)});
    }
    const bool prepends = scheme == "always" || (scheme == "first" && word.is_first);
    std::string marked;
    for (const Word& next : parts) {
      if ((prepends || !marked.empty()) && !next.text.starts_with(mark)) marked += mark;
      marked += next.text;
    }
    if (!marked.empty()) words.push_back({std::move(marked), word.is_first});
  };
}

PreTokenizer metaspace(const Setting& part, bool follows_normalizer) {
  // Which word is the first would depend on what the normalizer removed.
  if (prepend_scheme(part) == "first" && follows_normalizer)
    part.refuse("the prepend_scheme 'first' is not supported after a normalizer");
  PreTokenizer marker = space_marker(part, false);
  if (!flag_or(part["split"], true)) return marker;
  const Pattern mark = Pattern::literal(part["replacement"].as_string());
  return one_after_another({marker, splitter(mark, Delimiter::merged_with_next)});
}

PreTokenizer piece_normalizer(const Setting& part) {
  const std::string& type = field(part, "type").as_string();
  if (type == "PrefixSpace") return add_prefix_space;
  if (type != "Metaspace") refuse_type(part);
  const std::string spaces = string_or(part["whitespace_match"], "only_space");
  if (spaces != "only_space" && spaces != "any_unicode")
    part.refuse("the whitespace_match '" + spaces + "' is not supported");
  return space_marker(part, spaces == "any_unicode");
}

PreTokenizer pre_tokenizer_step(const Setting& part, bool follows_normalizer) {
  const std::string& type = part["type"].as_string();
  if (type == "ByteLevel") return byte_level(part);
  if (type == "Metaspace") return metaspace(part, follows_normalizer);
  if (type == "WhitespaceSplit") return at_spaces();
  if (type == "Punctuation") return at_punctuation(read_delimiter(part["behavior"]));
  if (type == "BertPreTokenizer") return one_after_another({at_spaces(), at_punctuation(Delimiter::isolated)});
  if (type == "Whitespace") {
    const std::string runs = text("[", word_characters, "]+|[^", word_characters, R"(\p{White_Space}]+)");
    return splitter(Pattern::regex(runs), Delimiter::removed, true);
  }
  if (type == "Digits") {
    const bool singly = field(part, "individual_digits").as_boolean();
    return splitter(Pattern::regex(R"(\p{N})"), singly ? Delimiter::isolated : Delimiter::contiguous);
  }
  if (type != "Split") refuse_type(part);
  return splitter(Pattern::read(field(part, "pattern")), read_delimiter(part["behavior"]),
                  flag_or(part["invert"], false));
}

}  // namespace

PreTokenizer read_pre_tokenizer(const Setting& file) {
  const bool follows_normalizer = !steps_of(file["normalizer"], "normalizers").empty();
  std::vector<PreTokenizer> steps;
  if (const Setting& part = file["piece_normalizer"]) steps.push_back(piece_normalizer(part));
  for (const Setting& step : steps_of(file["pre_tokenizer"], "pretokenizers")) {
    steps.push_back(pre_tokenizer_step(step, follows_normalizer));
  }
  if (flag_or(file["model"]["byte_level"], false)) steps.emplace_back(spell_bytes);
  return one_after_another(std::move(steps));
}

}  // namespace tenon::language
