#pragma once

#include <string>
#include <string_view>

namespace tenon::tables {

/// A CSV file as it is written, cell by cell.
class CsvText {
 public:
  CsvText(char delimiter, char decimal) : delimiter_(delimiter), decimal_(decimal) {}

  /// What a spreadsheet would take for a formula gets an apostrophe before it.
  void add_text(std::string_view cell);
  void add_number(double number, int digits);
  void end_row();

  /// With `marks_encoding`, text beyond ASCII starts with the byte order mark, without which Excel misreads it.
  std::string finish(bool marks_encoding) &&;

 private:
  void add(std::string_view cell);

  char delimiter_;
  char decimal_;
  bool starts_row_ = true;
  std::string text_;
};

}  // namespace tenon::tables
