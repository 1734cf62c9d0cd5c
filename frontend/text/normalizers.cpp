// What is done to text before it is divided.
#include <utf8proc.h>

#include <algorithm>

#include "frontend/text/character_map.hpp"
#include "frontend/text/parts.hpp"
#include "frontend/text/pattern.hpp"
#include "frontend/text/unicode.hpp"

namespace tenon::language {
namespace {

using Point = utf8proc_int32_t;

utf8proc_category_t category_of(char32_t point) { return utf8proc_category(static_cast<Point>(point)); }
int combining_class(Point point) { return utf8proc_get_property(point)->combining_class; }

/// utf8proc would order the marks too, but in quadratic time.
std::u32string normal_form(const std::u32string& given, bool compatible, bool composed) {
  constexpr int longest_decomposition = 18;
  const auto splitting = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<Point> points;
  for (const char32_t point : given) {
    Point parts[longest_decomposition];
    const auto count = utf8proc_decompose_char(static_cast<Point>(point), parts, std::size(parts), splitting, nullptr);
    points.insert(points.end(), parts, parts + count);
  }
  const auto is_mark = [](Point point) { return combining_class(point) != 0; };
  for (auto end = points.begin(); end != points.end();) {
    const auto begin = std::find_if(end, points.end(), is_mark);
    end = std::find_if_not(begin, points.end(), is_mark);
    std::stable_sort(begin, end, [](Point a, Point b) { return combining_class(a) < combining_class(b); });
  }
  const auto joining = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  if (composed) points.resize(utf8proc_normalize_utf32(points.data(), std::ssize(points), joining));
  return {points.begin(), points.end()};
}

std::u32string in_lower_case(const std::u32string& points) {
  std::u32string lowered;
  for (const char32_t point : points) {
    lowered += static_cast<char32_t>(utf8proc_tolower(static_cast<Point>(point)));
    if (point == U'\u0130') lowered += U'\u0307';  // the one letter that becomes two: I keeps its dot
  }
  return lowered;
}

std::u32string without_marks(std::u32string points) {
  std::erase_if(points, [](char32_t point) {
    return category_of(point) >= UTF8PROC_CATEGORY_MN && category_of(point) <= UTF8PROC_CATEGORY_ME;
  });
  return points;
}

class BertNormalizer {
 public:
  explicit BertNormalizer(const Setting& part)
      : cleans_(flag_or(part["clean_text"], true)),
        spaces_ideographs_(flag_or(part["handle_chinese_chars"], true)),
        lowers_(flag_or(part["lowercase"], true)),
        strips_accents_(flag_or(part["strip_accents"], lowers_)) {}

  std::u32string operator()(const std::u32string& given) const {
    std::u32string points;
    for (const char32_t point : given) {
      if (cleans_ && is_unprintable(point)) continue;
      if (spaces_ideographs_ && is_ideograph(point)) {
        points += {U' ', point, U' '};
      } else {
        points += cleans_ && is_white_space(point) ? U' ' : point;
      }
    }
    if (strips_accents_) {
      points = normal_form(points, false, false);
      std::erase_if(points, [](char32_t point) { return category_of(point) == UTF8PROC_CATEGORY_MN; });
    }
    return lowers_ ? in_lower_case(points) : points;
  }

 private:
  static bool is_unprintable(char32_t point) {
    if (point == '\t' || point == '\n' || point == '\r') return false;
    return point == U'\uFFFD' || category_of(point) >= UTF8PROC_CATEGORY_CC;
  }

  static bool is_ideograph(char32_t point) {
    constexpr std::pair<char32_t, char32_t> blocks[] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},
                                                        {0x20000, 0x2A6DF}, {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF},
                                                        {0x2F800, 0x2FA1F}};
    return std::ranges::any_of(blocks, [&](auto block) { return point >= block.first && point <= block.second; });
  }

  bool cleans_, spaces_ideographs_, lowers_, strips_accents_;
};

Normalizer on_code_points(std::function<std::u32string(std::u32string)> change) {
  return [change = std::move(change)](std::string_view utf8) { return to_utf8(change(code_points(utf8))); };
}

Normalizer normalizer_step(const Setting& part) {
  const std::string& type = part["type"].as_string();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return on_code_points([compatible = type[2] == 'K', composed = type.back() == 'C'](const std::u32string& points) {
      return normal_form(points, compatible, composed);
    });
  }
  if (type == "Lowercase") return on_code_points(in_lower_case);
  if (type == "StripAccents") return on_code_points(without_marks);
  if (type == "BertNormalizer") return on_code_points(BertNormalizer(part));
  if (type == "Precompiled") return CharacterMap(field(part, "precompiled_charsmap").as_string());
  if (type == "Prepend") {
    return [prefix = field(part, "prepend").as_string()](std::string_view utf8) {
      return utf8.empty() ? std::string() : text(prefix, utf8);
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::read(field(part, "pattern")), content = field(part, "content").as_string()](
               std::string_view utf8) { return pattern.replace(utf8, content); };
  }
  if (type != "Strip") refuse_type(part);
  return [left = field(part, "strip_left").as_boolean(),
          right = field(part, "strip_right").as_boolean()](std::string_view utf8) {
    if (left) utf8 = without_leading_space(utf8);
    return std::string(right ? without_trailing_space(utf8) : utf8);
  };
}

}  // namespace

Normalizer read_normalizer(const Setting& part) {
  std::vector<Normalizer> steps;
  for (const Setting& step : steps_of(part, "normalizers")) steps.push_back(normalizer_step(step));
  return [steps = std::move(steps)](std::string_view given) {
    std::string utf8(given);
    for (const Normalizer& step : steps) utf8 = step(utf8);
    return utf8;
  };
}

}  // namespace tenon::language
