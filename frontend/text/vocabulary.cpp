#include "frontend/text/vocabulary.hpp"

#include <bit>
#include <charconv>
#include <cmath>

namespace tenon::language {
namespace {

template <class T>
T number_of(const std::string& token, const std::string& digits) {
  T number = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  require(error == std::errc() && stop == end && std::isfinite(number), "model.vocab gives the token '", token,
          "' the value '", digits, "', but a number is expected");
  return number;
}

}  // namespace

Vocabulary::Vocabulary(const Setting& described, FlatJson content) {
  if (content.items == 0 || content.scalars.size() != 2 * content.items) {
    described.refuse("expected tokens, each with an id or a score");
  }
  const bool has_scores = described.kind == Setting::Kind::list;
  tokens.reserve(content.items);
  for (size_t i = 0; i < content.items; ++i) {
    std::string& token = content.scalars[2 * i];
    const std::string& number = content.scalars[2 * i + 1];
    require(token.size() <= max_token_bytes, "a token has ", token.size(), " bytes, but the limit is ",
            max_token_bytes);
    const auto id = has_scores ? static_cast<int64_t>(i) : number_of<int64_t>(token, number);
    require(id >= 0 && id < max_vocabulary, "the token '", token, "' has the id ", id, ", but ids are from 0 to ",
            max_vocabulary - 1);
    if (has_scores) scores.push_back(number_of<double>(token, number));
    if (id >= std::ssize(tokens)) tokens.resize(id + 1);
    require(tokens[id].empty(), "the tokens '", tokens[id], "' and '", token, "' both have the id ", id);
    tokens[id] = std::move(token);
  }
  slots_.assign(std::bit_ceil(3 * content.items), -1);
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    if (!tokens[id].empty()) slots_[slot_of(tokens[id])] = id;
  }
}

size_t Vocabulary::slot_of(std::string_view token) const {
  const size_t last = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(token) & last;
  while (slots_[slot] >= 0 && tokens[slots_[slot]] != token) slot = (slot + 1) & last;
  return slot;
}

std::optional<int64_t> Vocabulary::find(std::string_view token) const {
  const int64_t id = slots_[slot_of(token)];
  return id < 0 ? std::nullopt : std::optional(id);
}

int64_t Vocabulary::id_of(std::string_view token, std::string_view role) const {
  const std::optional<int64_t> id = find(token);
  if (!id) fail("the vocabulary lacks '", token, "', which is ", role);
  return *id;
}

bool Vocabulary::spell_bytes(std::string_view bytes, Tokens& spelt) const {
  const size_t before = spelt.size();
  for (const char byte : bytes) {
    char token[8];
    std::snprintf(token, sizeof token, "<0x%02X>", static_cast<unsigned char>(byte));
    const std::optional<int64_t> id = find(token);
    if (!id) {
      spelt.resize(before);
      return false;
    }
    spelt.push_back(*id);
  }
  return true;
}

}  // namespace tenon::language
