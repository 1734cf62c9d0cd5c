#include "frontend/tables/csv_text.hpp"

#include <csv.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "frontend/tables/cells.hpp"

namespace tenon::tables {

void CsvText::add_text(std::string_view cell) {
  const size_t first = cell.find_first_not_of(' ');
  const bool is_formula =
      first != std::string_view::npos && cell.find_first_of("=+-@\t\r\n") == first && !parse_number(cell);
  add(is_formula ? text("'", cell) : cell);
}

void CsvText::add_number(double number, int digits) {
  char chars[32];
  char* end = std::to_chars(chars, std::end(chars), number, std::chars_format::general, digits).ptr;
  std::replace(chars, end, '.', decimal_);
  add({chars, end});
}

void CsvText::add(std::string_view cell) {
  if (!std::exchange(starts_row_, false)) text_ += delimiter_;
  // A spreadsheet may split at ; or a tab, whatever the delimiter is.
  const auto is_special = [&](char c) {
    return c == delimiter_ || c == ';' || c == '"' || static_cast<unsigned char>(c) < ' ';
  };
  if (std::ranges::none_of(cell, is_special)) {
    text_ += cell;
    return;
  }
  std::string quoted(csv_write(nullptr, 0, cell.data(), cell.size()), 0);
  csv_write(quoted.data(), quoted.size(), cell.data(), cell.size());
  text_ += quoted;
}

void CsvText::end_row() {
  text_ += '\n';
  starts_row_ = true;
}

std::string CsvText::finish(bool marks_encoding) && {
  if (marks_encoding && !is_ascii(text_)) text_.insert(0, byte_order_mark);
  return std::move(text_);
}

}  // namespace tenon::tables
