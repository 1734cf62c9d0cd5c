// A tokenizer's tokens: by id, by spelling, and by what text they begin.
#pragma once

#include <algorithm>
#include <optional>

#include "frontend/data/json.hpp"
#include "frontend/text/parts.hpp"

namespace tenon::language {

/// Several times the largest that is published.
inline constexpr int64_t max_vocabulary = 1 << 22;
/// It bounds the work for each byte of text.
inline constexpr size_t max_token_bytes = 4096;

class Vocabulary {
 public:
  /// From {token: id}, or from a list of [token, score].
  Vocabulary(const Setting& described, FlatJson content);

  std::optional<int64_t> find(std::string_view token) const;
  /// An error names the `role` that the token has.
  int64_t id_of(std::string_view token, std::string_view role) const;
  /// Appends tokens such as <0x0A> for the bytes, if there is one for each.
  bool spell_bytes(std::string_view bytes, Tokens& spelt) const;

  Strings tokens;  ///< by id; empty where none has it
  std::vector<double> scores;

 private:
  /// Where the token's id is, or would be.
  size_t slot_of(std::string_view token) const;

  // Ids by their token's hash, or -1. Each merge takes three lookups, which a map of nodes makes slow.
  std::vector<int32_t> slots_;
};

/// Finds the tokens with which a text starts.
class Prefixes {
 public:
  using Entry = std::pair<std::string_view, int64_t>;

  Prefixes() = default;
  /// The spellings differ, and outlast it.
  explicit Prefixes(std::vector<Entry> entries) : entries_(std::move(entries)) { std::ranges::sort(entries_); }

  /// Calls f(length, id) for each but an empty one, shortest first.
  template <class F>
  void for_each(std::string_view utf8, F f) const {
    // Those that agree with the text before `at`.
    auto first = entries_.begin();
    auto last = entries_.end();
    for (size_t at = 0; at < utf8.size() && first != last; ++at) {
      const auto byte_at = [at](std::string_view s) { return at < s.size() ? static_cast<unsigned char>(s[at]) : -1; };
      first = std::partition_point(first, last, [&](const Entry& e) { return byte_at(e.first) < byte_at(utf8); });
      last = std::partition_point(first, last, [&](const Entry& e) { return byte_at(e.first) == byte_at(utf8); });
      if (first != last && first->first.size() == at + 1) f(at + 1, first->second);
    }
  }

  struct Match {
    size_t length = 0;  ///< 0 if there is none
    int64_t id = 0;
  };
  Match longest(std::string_view utf8) const {
    Match match;
    for_each(utf8, [&](size_t length, int64_t id) { match = {length, id}; });
    return match;
  }

 private:
  std::vector<Entry> entries_;
};

/// Appends the tokens of a word. It refers to its vocabulary.
using Subwords = std::function<void(std::string_view, Tokens&)>;
Subwords read_subwords(const Setting& model, const Vocabulary& vocabulary, const FlatJson& merges);

}  // namespace tenon::language
