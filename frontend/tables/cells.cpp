#include "frontend/tables/cells.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "frontend/text/unicode.hpp"

namespace tenon::tables {
namespace {

constexpr size_t most_quoted_bytes = 60;
constexpr std::string_view minus_sign = "\xE2\x88\x92";

std::string_view trimmed(std::string_view utf8) {
  return language::without_trailing_space(language::without_leading_space(utf8));
}

std::string mapped(std::string_view utf8, int options) {
  utf8proc_uint8_t* result = nullptr;
  const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(utf8.data()), std::ssize(utf8), &result,
                                 static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  require(size >= 0, "its text is not valid Unicode");
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(size)};
}

}  // namespace

bool is_ascii(std::string_view chars) {
  return std::ranges::all_of(chars, [](char c) { return static_cast<unsigned char>(c) < 0x80; });
}

void require_utf8(std::string_view cell) {
  if (language::valid_length(cell) != cell.size()) fail(in_quotes(cell), " is not UTF-8; save the file as UTF-8");
}

std::string in_quotes(std::string_view cell) {
  std::string shown = language::repaired(cell.substr(0, most_quoted_bytes));
  std::ranges::replace_if(
      shown, [](char c) { return static_cast<unsigned char>(c) < ' '; }, ' ');
  return text("'", shown, cell.size() > most_quoted_bytes ? "...'" : "'");
}

std::string name_in(std::string_view cell) {
  require_utf8(cell);
  return is_ascii(cell) ? std::string(trimmed(cell)) : mapped(trimmed(cell), UTF8PROC_COMPOSE);
}

std::string column_key(std::string_view name) {
  constexpr int loosely = UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE;
  const std::string folded = is_ascii(name) ? lowercase(name) : mapped(language::repaired(name), loosely);
  std::string key;
  for (const char c : trimmed(folded)) {
    const bool is_space = c == ' ' || c == '\t' || c == '\n' || c == '\r';
    if (!is_space || !key.ends_with(' ')) key += is_space ? ' ' : c;
  }
  return key;
}

std::optional<double> parse_number(std::string_view chars) {
  if (chars.starts_with('+') && !chars.starts_with("+-")) chars.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(chars.data(), chars.data() + chars.size(), number);
  const bool is_whole = error == std::errc() && end == chars.data() + chars.size();
  return is_whole && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

double number_in(std::string_view cell, char decimal) {
  if (const auto plain = decimal == '.' ? parse_number(cell) : std::nullopt) return *plain;
  require_utf8(cell);
  std::string chars = lowercase(trimmed(cell));
  require(!chars.empty(), "the cell is empty; expected a number");
  if (chars == "true" || chars == "false") return chars == "true" ? 1 : 0;
  if (chars.starts_with(minus_sign)) chars.replace(0, minus_sign.size(), "-");

  const char other = decimal == '.' ? ',' : '.';
  const bool has_other = chars.find(other) != std::string::npos;
  std::ranges::replace(chars, ',', '.');
  const std::optional<double> number = parse_number(chars);
  if (number && !has_other) return *number;
  if (!number) fail(in_quotes(cell), " is not a finite number; expected digits, without units or thousands separators");
  const std::string mark(1, other);
  fail(in_quotes(cell), " has a '", mark, "'; if that is the decimal mark, set data.decimal to \"", mark,
       "\", and otherwise save the numbers without thousands separators");
}

fs::path file_in(std::string_view cell, const Shard& shard) {
  require_utf8(cell);
  std::string name(trimmed(cell));
  require(!name.empty(), "the cell is empty; expected the path of a file");
  std::ranges::replace(name, '\\', '/');
  fs::path file = shard.path.parent_path() / name;
  std::error_code unreadable;
  require(fs::is_regular_file(file, unreadable), "there is no file ", file.string());
  return file;
}

}  // namespace tenon::tables
