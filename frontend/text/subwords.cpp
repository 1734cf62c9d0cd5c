// The three ways to divide a word into tokens: what the file calls its model.
#include <queue>
#include <unordered_map>
#include <utility>

#include "frontend/text/unicode.hpp"
#include "frontend/text/vocabulary.hpp"

namespace tenon::language {
namespace {

/// Starts from characters, and merges the pair of neighbours that comes first in a list, until none is listed.
class BytePairs {
 public:
  BytePairs(const Setting& model, const Vocabulary& vocabulary, const FlatJson& merges)
      : vocabulary_(&vocabulary),
        prefix_(string_or(model["continuing_subword_prefix"])),
        suffix_(string_or(model["end_of_word_suffix"])),
        unknown_(string_or(model["unk_token"])),
        fuses_unknown_(flag_or(model["fuse_unk"], false)),
        spells_bytes_(flag_or(model["byte_fallback"], false)),
        prefers_whole_words_(flag_or(model["ignore_merges"], false)) {
    if (model["dropout"] && model["dropout"].as_real() != 0) model.refuse("dropout is not supported");
    const bool has_pairs = merges.scalars.size() == 2 * merges.items;
    if (!has_pairs && merges.scalars.size() != merges.items) model["merges"].refuse("expected pairs of tokens");
    merges_.reserve(merges.items);
    for (size_t i = 0; i < merges.items; ++i) {
      if (has_pairs) {
        add_merge(merges.scalars[2 * i], merges.scalars[2 * i + 1], i);
        continue;
      }
      const std::string_view both = merges.scalars[i];
      const size_t space = both.find(' ');
      require(space != std::string_view::npos, "the merge '", both, "' is not two tokens");
      add_merge(both.substr(0, space), both.substr(space + 1), i);
    }
  }

  void operator()(std::string_view word, Tokens& ids) const {
    if (const auto whole = prefers_whole_words_ ? vocabulary_->find(word) : std::nullopt) {
      ids.push_back(*whole);
      return;
    }
    for (const int64_t id : merged(characters(word))) {
      if (id != gone) ids.push_back(id);
    }
  }

 private:
  struct Merge {
    size_t rank;
    int64_t id;
  };
  static constexpr int64_t gone = -1;

  static int64_t pair_key(int64_t left, int64_t right) { return left * max_vocabulary + right; }

  void add_merge(std::string_view left, std::string_view right, size_t rank) {
    const auto id_of = [&](std::string_view token) { return vocabulary_->id_of(token, "part of a merge"); };
    const std::string both = std::string(left).append(right.substr(std::min(prefix_.size(), right.size())));
    merges_[pair_key(id_of(left), id_of(right))] = {rank, id_of(both)};
  }

  /// Without an unknown token, a character that the vocabulary lacks is dropped.
  Tokens characters(std::string_view word) const {
    Tokens ids;
    bool owes_unknown = false;
    const auto settle = [&] {
      if (std::exchange(owes_unknown, false)) ids.push_back(vocabulary_->id_of(unknown_, "its unk_token"));
    };
    for (size_t at = 0; at < word.size();) {
      std::string token = at > 0 ? prefix_ : "";
      token += first_character(word.substr(at));
      at += character_size(word[at]);
      if (at == word.size()) token += suffix_;
      if (const std::optional<int64_t> id = vocabulary_->find(token)) {
        settle();
        ids.push_back(*id);
      } else if (!spells_bytes_ || !vocabulary_->spell_bytes(token, ids)) {
        if (!fuses_unknown_) settle();
        owes_unknown = !unknown_.empty();
      }
    }
    settle();
    return ids;
  }

  /// A merge takes its left token's place. With a heap of candidates, a word of n characters takes n log n steps.
  Tokens merged(Tokens ids) const {
    const int64_t count = std::ssize(ids);
    std::vector<int64_t> previous(count);
    std::vector<int64_t> next(count);
    for (int64_t i = 0; i < count; ++i) {
      previous[i] = i - 1;
      next[i] = i + 1;
    }
    const auto merge_at = [&](int64_t i) -> const Merge* {
      if (i < 0 || ids[i] == gone || next[i] == count) return nullptr;
      const auto found = merges_.find(pair_key(ids[i], ids[next[i]]));
      return found == merges_.end() ? nullptr : &found->second;
    };
    using Candidate = std::pair<size_t, int64_t>;  // a rank and a place
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto offer = [&](int64_t i) {
      if (const Merge* merge = merge_at(i)) candidates.emplace(merge->rank, i);
    };
    for (int64_t i = 0; i < count; ++i) offer(i);
    while (!candidates.empty()) {
      const auto [rank, i] = candidates.top();
      candidates.pop();
      const Merge* merge = merge_at(i);
      if (merge == nullptr || merge->rank != rank) continue;
      ids[i] = merge->id;
      ids[next[i]] = gone;
      next[i] = next[next[i]];
      if (next[i] < count) previous[next[i]] = i;
      offer(previous[i]);
      offer(i);
    }
    return ids;
  }

  const Vocabulary* vocabulary_;
  std::string prefix_, suffix_, unknown_;
  bool fuses_unknown_, spells_bytes_, prefers_whole_words_;
  std::unordered_map<int64_t, Merge> merges_;
};

/// The tokens that start with `prefix`, without it.
Prefixes tokens_after(const Vocabulary& vocabulary, std::string_view prefix) {
  std::vector<Prefixes::Entry> entries;
  for (int64_t id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const std::string_view token = vocabulary.tokens[id];
    if (token.starts_with(prefix) && vocabulary.find(token) == id)
      entries.emplace_back(token.substr(prefix.size()), id);
  }
  return Prefixes(std::move(entries));
}

/// Takes the longest token again and again. A word with a part that no token covers is unknown as a whole.
class WordPieces {
 public:
  WordPieces(const Setting& model, const Vocabulary& vocabulary)
      : starts_(tokens_after(vocabulary, "")),
        continuations_(tokens_after(vocabulary, field(model, "continuing_subword_prefix").as_string())),
        unknown_(vocabulary.id_of(field(model, "unk_token").as_string(), "its unk_token")),
        max_characters_(field(model, "max_input_chars_per_word").as_integer()) {}

  void operator()(std::string_view word, Tokens& ids) const {
    const size_t before = ids.size();
    const bool is_short = std::ranges::count_if(word, starts_character) <= max_characters_;
    while (is_short && !word.empty()) {
      const Prefixes::Match match = (ids.size() == before ? starts_ : continuations_).longest(word);
      if (match.length == 0) break;
      ids.push_back(match.id);
      word.remove_prefix(match.length);
    }
    if (word.empty()) return;
    ids.resize(before);
    ids.push_back(unknown_);
  }

 private:
  Prefixes starts_, continuations_;
  int64_t unknown_, max_characters_;
};

/// Finds the tokens whose scores have the largest sum, by Viterbi's algorithm.
class Unigram {
 public:
  Unigram(const Setting& model, const Vocabulary& vocabulary)
      : vocabulary_(&vocabulary),
        pieces_(tokens_after(vocabulary, "")),
        unknown_(model["unk_id"] ? model["unk_id"].as_integer() : no_token),
        unknown_score_(std::ranges::min(vocabulary.scores) - unknown_penalty),
        spells_bytes_(flag_or(model["byte_fallback"], false)) {
    if (unknown_ < no_token || unknown_ >= std::ssize(vocabulary.tokens))
      model["unk_id"].refuse("no token has this id");
  }

  void operator()(std::string_view word, Tokens& ids) const {
    const std::vector<Path> best = best_paths(word);
    std::vector<std::string_view> pieces;  // last first; unknown neighbours make one
    for (size_t end = word.size(); end > 0;) {
      size_t start = best[end].start;
      while (best[end].id == unknown_ && start > 0 && best[start].id == unknown_) start = best[start].start;
      pieces.push_back(word.substr(start, end - start));
      end = start;
    }
    std::ranges::reverse(pieces);
    for (const std::string_view piece : pieces) {
      if (const std::optional<int64_t> id = vocabulary_->find(piece)) {
        ids.push_back(*id);
      } else if (!spells_bytes_ || !vocabulary_->spell_bytes(piece, ids)) {
        require(unknown_ != no_token, "the vocabulary lacks '", piece, "', and has no unk_id");
        ids.push_back(unknown_);
      }
    }
  }

 private:
  static constexpr int64_t no_token = -1;
  static constexpr double unknown_penalty = 10;  // SentencePiece's

  /// The best way to some byte, and its last token.
  struct Path {
    bool exists = false;
    double score = 0;
    size_t start = 0;
    int64_t id = no_token;
  };

  std::vector<Path> best_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (size_t start = 0; start < word.size(); start += character_size(word[start])) {
      const auto offer = [&](size_t length, int64_t id, double score) {
        const Path path{true, best[start].score + score, start, id};
        Path& rival = best[start + length];
        if (!rival.exists || path.score > rival.score) rival = path;
      };
      const size_t character = character_size(word[start]);
      bool is_known = false;
      pieces_.for_each(word.substr(start), [&](size_t length, int64_t id) {
        offer(length, id, vocabulary_->scores[id]);
        is_known = is_known || length == character;
      });
      if (!is_known) offer(character, unknown_, unknown_score_);
    }
    return best;
  }

  const Vocabulary* vocabulary_;
  Prefixes pieces_;
  int64_t unknown_;
  double unknown_score_;
  bool spells_bytes_;
};

/// Older files do not name it.
std::string model_type(const Setting& model, const Vocabulary& vocabulary) {
  if (model["type"]) return model["type"].as_string();
  if (!vocabulary.scores.empty()) return "Unigram";
  return model["merges"] ? "BPE" : model["max_input_chars_per_word"] ? "WordPiece" : "WordLevel";
}

}  // namespace

Subwords read_subwords(const Setting& model, const Vocabulary& vocabulary, const FlatJson& merges) {
  const std::string type = model_type(model, vocabulary);
  if (type == "BPE") return BytePairs(model, vocabulary, merges);
  if (type == "WordPiece") return WordPieces(model, vocabulary);
  if (type != "Unigram") model.refuse("the type '" + type + "' is not supported");
  if (vocabulary.scores.empty()) model["vocab"].refuse("expected a list of tokens with their scores");
  return Unigram(model, vocabulary);
}

}  // namespace tenon::language
