// From tokens back to text: what the file calls its decoder.
#include <charconv>
#include <map>
#include <optional>

#include "frontend/text/parts.hpp"
#include "frontend/text/pattern.hpp"
#include "frontend/text/unicode.hpp"

namespace tenon::language {
namespace {

/// `change` is told whether its token is the first.
Detokenizer for_each_token(std::function<std::string(std::string, bool)> change) {
  return [change = std::move(change)](Strings tokens) {
    for (std::string& token : tokens) token = change(token, &token == tokens.data());
    return tokens;
  };
}

/// An added token may hold other characters than those for bytes, and then stands for itself.
std::string bytes_of_token(const std::string& token) {
  static const std::map<char32_t, char> byte_of = [] {
    std::map<char32_t, char> made;
    for (int byte = 0; byte < 256; ++byte) made[byte_as_character(byte)] = static_cast<char>(byte);
    return made;
  }();
  std::string bytes;
  for (const char32_t point : code_points(token)) {
    const auto found = byte_of.find(point);
    if (found == byte_of.end()) return token;
    bytes += found->second;
  }
  return bytes;
}

Strings from_byte_level(const Strings& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += bytes_of_token(token);
  return {repaired(bytes)};
}

/// Of a token such as <0x0A>.
std::optional<char> spelt_byte(const std::string& token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

/// A run of bytes that is not valid as a whole gives U+FFFD for each.
Strings from_spelt_bytes(const Strings& tokens) {
  Strings pieces;
  std::string run;
  const auto end_run = [&] {
    if (valid_length(run) < run.size()) {
      pieces.insert(pieces.end(), run.size(), std::string(replacement_character));
    } else if (!run.empty()) {
      pieces.push_back(run);
    }
    run.clear();
  };
  for (const std::string& token : tokens) {
    if (const std::optional<char> byte = spelt_byte(token)) {
      run += *byte;
    } else {
      end_run();
      pieces.push_back(token);
    }
  }
  end_run();
  return pieces;
}

/// Takes the space from before English punctuation and contractions.
std::string tidied(std::string token) {
  constexpr std::pair<std::string_view, std::string_view> rules[] = {
      {" .", "."},   {" ?", "?"},           {" !", "!"},   {" ,", ","},     {" ' ", "'"},   {" n't", "n't"},
      {" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
  for (const auto& [from, to] : rules) {
    for (size_t at = token.find(from); at != std::string::npos; at = token.find(from, at + to.size())) {
      token.replace(at, from.size(), to);
    }
  }
  return token;
}

Detokenizer from_word_pieces(const Setting& part) {
  return for_each_token([prefix = field(part, "prefix").as_string(), tidies = field(part, "cleanup").as_boolean()](
                            std::string token, bool is_first) {
    if (!is_first) token = token.starts_with(prefix) ? token.substr(prefix.size()) : " " + token;
    return tidies ? tidied(token) : token;
  });
}

Detokenizer stripper(const Setting& part) {
  return for_each_token([content = field(part, "content").as_string(), start = field(part, "start").as_integer(),
                         stop = field(part, "stop").as_integer()](std::string_view token, bool /*is_first*/) {
    if (content.empty()) return std::string(token);
    for (int64_t i = 0; i < start && token.starts_with(content); ++i) token.remove_prefix(content.size());
    for (int64_t i = 0; i < stop && token.ends_with(content); ++i) token.remove_suffix(content.size());
    return std::string(token);
  });
}

Detokenizer detokenizer_step(const Setting& part) {
  const std::string& type = part["type"].as_string();
  if (type == "ByteLevel") return from_byte_level;
  if (type == "ByteFallback") return from_spelt_bytes;
  if (type == "WordPiece") return from_word_pieces(part);
  if (type == "Strip") return stripper(part);
  if (type == "Fuse") return [](const Strings& tokens) { return Strings{join(tokens, "")}; };
  if (type == "Metaspace") {
    return for_each_token([mark = Pattern::literal(field(part, "replacement").as_string()),
                           was_prepended = prepend_scheme(part) != "never"](std::string_view token, bool is_first) {
      return mark.replace(token, is_first && was_prepended ? "" : " ");
    });
  }
  if (type != "Replace") refuse_type(part);
  return for_each_token([pattern = Pattern::read(field(part, "pattern")), content = field(part, "content").as_string()](
                            std::string_view token, bool /*is_first*/) { return pattern.replace(token, content); });
}

}  // namespace

Detokenizer read_detokenizer(const Setting& file) {
  if (flag_or(file["model"]["byte_level"], false)) return from_byte_level;
  const Setting& part = file["decoder"];
  if (!part) return [](const Strings& tokens) { return Strings{join(tokens, " ")}; };
  std::vector<Detokenizer> steps;
  for (const Setting& step : steps_of(part, "decoders")) steps.push_back(detokenizer_step(step));
  return [steps = std::move(steps)](Strings tokens) {
    for (const Detokenizer& step : steps) tokens = step(std::move(tokens));
    return tokens;
  };
}

}  // namespace tenon::language
