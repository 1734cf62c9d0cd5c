#include "frontend/text/added_tokens.hpp"

#include "frontend/text/unicode.hpp"

namespace tenon::language {

AddedTokens::AddedTokens(const Setting& list, const Vocabulary& vocabulary, const Normalizer& normalize) {
  for (const Setting& entry : list.as_list()) {
    const std::string& content = field(entry, "content").as_string();
    const bool is_special = flag_or(entry["special"], false);
    const bool is_normalized = flag_or(entry["normalized"], !is_special);
    const int64_t id = vocabulary.find(content).value_or(field(entry, "id").as_integer());
    if (id < 0 || id >= max_vocabulary || content.size() > max_token_bytes) {
      entry.refuse(
          text("ids are from 0 to ", max_vocabulary - 1, ", and tokens have up to ", max_token_bytes, " bytes"));
    }
    if (id < std::ssize(vocabulary.tokens) && !vocabulary.tokens[id].empty() && vocabulary.tokens[id] != content) {
      entry.refuse(text("'", content, "' has the id ", id, ", which is that of '", vocabulary.tokens[id], "'"));
    }
    by_id[id] = {.content = content,
                 .spelling = is_normalized ? normalize(content) : content,
                 .is_special = is_special,
                 .is_normalized = is_normalized,
                 .is_single_word = flag_or(entry["single_word"], false),
                 .takes_space_before = flag_or(entry["lstrip"], false),
                 .takes_space_after = flag_or(entry["rstrip"], false)};
  }
  std::map<std::string_view, int64_t> raw;
  std::map<std::string_view, int64_t> normalized;
  for (const auto& [id, token] : by_id) (token.is_normalized ? normalized : raw).emplace(token.spelling, id);
  in_raw_text_ = Prefixes({raw.begin(), raw.end()});
  in_normalized_text_ = Prefixes({normalized.begin(), normalized.end()});
}

bool AddedTokens::touches_word(std::string_view before, std::string_view after) const {
  return (!before.empty() && word_character_.occurs_in(last_character(before))) ||
         (!after.empty() && word_character_.occurs_in(first_character(after)));
}

void AddedTokens::encode(std::string_view utf8, bool is_normalized, Tokens& ids,
                         const std::function<void(std::string_view)>& between) const {
  size_t done = 0;
  for (size_t at = 0; at < utf8.size();) {
    const size_t start = at;
    const Prefixes::Match match = (is_normalized ? in_normalized_text_ : in_raw_text_).longest(utf8.substr(at));
    at += std::max<size_t>(match.length, 1);
    if (match.length == 0) continue;
    const AddedToken& token = by_id.at(match.id);
    if (token.is_single_word && touches_word(utf8.substr(0, start), utf8.substr(at))) continue;

    std::string_view before = utf8.substr(done, start - std::min(done, start));
    if (token.takes_space_before) before = without_trailing_space(before);
    if (!before.empty()) between(before);
    ids.push_back(match.id);
    done = token.takes_space_after ? utf8.size() - without_leading_space(utf8.substr(std::max(at, done))).size() : at;
  }
  if (done < utf8.size()) between(utf8.substr(done));
}

}  // namespace tenon::language
