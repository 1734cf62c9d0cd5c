// Regular expressions, in RE2's syntax, whose time is linear in the text.
#include <re2/re2.h>

#include <memory>

#include "plugins/strings/pieces.hpp"

namespace tenon {
namespace {

class Pattern {
 public:
  /// Of the matches that start at one place, it finds the longest.
  explicit Pattern(const std::string& pattern) {
    RE2::Options options(RE2::Quiet);
    options.set_longest_match(true);
    compiled_ = std::make_unique<RE2>(pattern, options);
    require(compiled_->ok(), "the pattern '", pattern, "' is not valid: ", compiled_->error());
  }

  bool matches(std::string_view chars) const { return RE2::FullMatch({chars.data(), chars.size()}, *compiled_); }

  /// The first match from `start` on, as a part of `chars`.
  std::optional<std::string_view> find(std::string_view chars, size_t start) const {
    re2::StringPiece found;
    if (!compiled_->Match({chars.data(), chars.size()}, start, chars.size(), RE2::UNANCHORED, &found, 1)) return {};
    return std::string_view(found.data(), found.size());
  }

 private:
  std::unique_ptr<RE2> compiled_;
};

Run prepare_full_match(Prepare& p) {
  const Pattern& pattern = p.shared("pattern", [&] { return Pattern(p.attribute_or<std::string>("pattern", "")); });
  return [&pattern](Call& call) {
    for (int64_t i = 0; i < call.input(0).count(); ++i) call.out<bool>(0)[i] = pattern.matches(call.input(0).string(i));
  };
}

Pieces characters_of(std::string_view rest) {
  Pieces characters;
  for (; !rest.empty(); rest.remove_prefix(characters.back().size())) {
    characters.push_back(rest.substr(0, Character(rest).length));
  }
  return characters;
}

class Tokenizer {
 public:
  explicit Tokenizer(const AttributeReader& node) : shortest_(node.attribute<int64_t>("mincharnum")) {
    require(shortest_ > 0, "mincharnum is ", shortest_, ", but must be positive");
    const Strings separators = node.attribute_or("separators", Strings());
    const auto token = node.attribute_or<std::string>("tokenexp", "");
    require(separators.empty() != token.empty(), "either separators or tokenexp must be given");
    if (token == "." || separators == Strings{""}) {
      require(shortest_ == 1, "mincharnum is ", shortest_, ", but each token is one character");
    } else if (separators.empty()) {
      token_.emplace(token);
    } else {
      for (const std::string& separator : separators) separators_.emplace_back(separator);
    }
  }

  Pieces operator()(std::string_view chars) const {
    if (token_) return matches(chars);
    if (separators_.empty()) return characters_of(chars);
    Pieces pieces = {chars};
    for (const Pattern& separator : separators_) {
      for (const std::string_view piece : std::exchange(pieces, {})) split(piece, separator, pieces);
    }
    return pieces;
  }

 private:
  bool is_long_enough(std::string_view token) const {
    const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    return std::ranges::count_if(token, starts_character) >= shortest_;
  }

  /// Where the search goes on after a match, or after its first character if it is not taken.
  static size_t after(std::string_view chars, std::string_view match, bool is_taken) {
    const auto start = static_cast<size_t>(match.data() - chars.data());
    return start + (is_taken ? match.size() : start < chars.size() ? Character(chars.substr(start)).length : 0);
  }

  Pieces matches(std::string_view chars) const {
    Pieces tokens;
    for (size_t at = 0; at < chars.size();) {
      const std::optional<std::string_view> match = token_->find(chars, at);
      if (!match) break;
      const bool is_taken = is_long_enough(*match);
      if (is_taken) tokens.push_back(*match);
      at = after(chars, *match, is_taken);
    }
    return tokens;
  }

  void split(std::string_view chars, const Pattern& separator, Pieces& pieces) const {
    for (size_t at = 0; at < chars.size();) {
      const std::string_view match = separator.find(chars, at).value_or(chars.substr(chars.size()));
      const std::string_view before(chars.data() + at, match.data());
      if (is_long_enough(before)) pieces.push_back(before);
      at = after(chars, match, !match.empty());
    }
  }

  int64_t shortest_;
  std::optional<Pattern> token_;
  std::vector<Pattern> separators_;
};

Run prepare_tokenizer(Prepare& p) {
  constexpr int64_t thread_strings = 8;  // fewer are done faster than another thread starts
  const Tokenizer& tokenize = p.shared("tokenizer", [&] { return Tokenizer(p); });
  return [&tokenize](Call& call) {
    std::vector<Pieces> rows(call.input(0).count());
    parallel_for(std::ssize(rows), thread_strings, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) rows[i] = tokenize(call.input(0).string(i));
    });
    if (call.attribute<bool>("mark") && !std::ranges::all_of(rows, &Pieces::empty)) {
      for (Pieces& row : rows) {
        row.insert(row.begin(), "\x02");
        row.emplace_back("\x03");
      }
    }
    set_pieces(call, rows, call.attribute<std::string_view>("pad_value"));
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.op("RegexFullMatch", 20)
      .doc("Whether the whole of each string matches the pattern.")
      .input("X", DType::string)
      .output("Y", DType::boolean)
      .optional<std::string>("pattern")
      .shape(like_input)
      .kernel(DType::string, prepare_full_match)
      .example(R"([2, 7] <pattern = "a.*">)");

  pack.op("com.microsoft", "Tokenizer", 1)
      .doc("Cuts each string into the matches of `tokenexp`, or at `separators`, as scikit-learn's exports need.")
      .input("X", DType::string)
      .output("Y", DType::string)
      .required<bool>("mark")
      .required<int64_t>("mincharnum")
      .required<std::string>("pad_value")
      .optional<Strings>("separators")
      .optional<std::string>("tokenexp")
      .shape(infer_pieces)
      .kernel(DType::string, prepare_tokenizer)
      .example(R"([7] <mark = 1, mincharnum = 1, pad_value = "-", tokenexp = "[ab]+">)");
}

}  // namespace tenon
