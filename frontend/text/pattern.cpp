#include "frontend/text/pattern.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "frontend/text/parts.hpp"

namespace tenon::language {
namespace {

std::string pcre_message(int code) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(code, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

/// Spells out \s, to which PCRE2 adds U+180E, and refuses the rest of what the libraries read differently.
std::string for_pcre(const Setting& given, bool is_rusts) {
  const std::string_view source = given.as_string();
  std::string translated;
  bool in_class = false;
  for (size_t at = 0; at < source.size();) {
    const std::string_view rest = source.substr(at);
    const std::string_view unit = rest.substr(0, rest[0] == '\\' ? 2 : 1);
    const auto refuse_if_next = [&](std::initializer_list<std::string_view> constructs) {
      for (const std::string_view construct : constructs) {
        if (rest.starts_with(construct)) given.refuse(text("'", construct, "' in a pattern is not supported"));
      }
    };
    refuse_if_next({"\\w", "\\W", "\\b", "\\B", "\\h", "\\H", "\\v", "\\V", "\\C", "\\K", "\\Q"});
    if (in_class) {
      refuse_if_next({"[", "&&"});
    } else {
      refuse_if_next({"(?m", "(*", "{,"});
    }
    if (is_rusts) refuse_if_next({"\\<", "\\>", "--", "~~"});
    in_class = unit == "[" || (in_class && unit != "]");
    translated += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
    at += unit.size();
  }
  return translated;
}

}  // namespace

Pattern::Pattern(const std::string& expression, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.c_str()), expression.size(),
                                   options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) fail("the pattern '", expression, "' is not valid: ", pcre_message(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where that fails, the pattern is interpreted
}

Pattern Pattern::regex(const std::string& expression) { return {expression, PCRE2_UCP | PCRE2_MULTILINE}; }

Pattern Pattern::literal(const std::string& characters) { return {characters, PCRE2_LITERAL}; }

Pattern Pattern::read(const Setting& described) {
  if (const Setting& given = described["Regex"]) {
    if (given.kind != Setting::Kind::map) return regex(for_pcre(given, false));
    const std::string& syntax = field(given, "syntax").as_string();
    if (syntax == "oniguruma") return regex(for_pcre(field(given, "pattern"), false));
    if (syntax != "fancy_regex") given.refuse("the syntax '" + syntax + "' is not supported");
    return {for_pcre(field(given, "pattern"), true), PCRE2_UCP | PCRE2_DOLLAR_ENDONLY};
  }
  if (!described["String"]) described.refuse("expected a String or a Regex");
  return literal(described["String"].as_string());
}

std::vector<Pattern::Span> Pattern::spans(std::string_view utf8) const {
  std::vector<Span> found;
  if (utf8.empty()) return found;
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free);
  size_t done = 0;
  // Checking the text at each match would take quadratic time.
  uint32_t options = PCRE2_NO_UTF_CHECK;
  while (true) {
    const int status =
        pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(utf8.data()), utf8.size(),
                    done, options, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("the tokenizer's pattern cannot be matched: ", pcre_message(status));
    const PCRE2_SIZE* range = pcre2_get_ovector_pointer(match.get());
    if (range[0] > done) found.push_back({done, range[0], false});
    found.push_back({range[0], range[1], true});
    done = range[1];
    options |= PCRE2_NOTEMPTY_ATSTART;
  }
  if (done < utf8.size()) found.push_back({done, utf8.size(), false});
  return found;
}

bool Pattern::occurs_in(std::string_view utf8) const { return std::ranges::any_of(spans(utf8), &Span::matches); }

std::string Pattern::replace(std::string_view utf8, std::string_view replacement) const {
  std::string replaced;
  for (const Span& span : spans(utf8)) {
    replaced += span.matches ? replacement : utf8.substr(span.begin, span.end - span.begin);
  }
  return replaced;
}

}  // namespace tenon::language
