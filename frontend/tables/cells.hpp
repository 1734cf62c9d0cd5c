// What a cell's text stands for. Errors leave its place to the caller.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "frontend/tables/table.hpp"

namespace tenon::tables {

inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

bool is_ascii(std::string_view chars);
void require_utf8(std::string_view cell);
/// In quotes, and cut short, for a message.
std::string in_quotes(std::string_view cell);

/// Without the spaces around it, and with its accents composed, so that names which look the same are equal.
std::string name_in(std::string_view cell);
/// The form in which columns are compared: also without case, and with single spaces.
std::string column_key(std::string_view name);

/// A finite number, and nothing else.
std::optional<double> parse_number(std::string_view chars);
/// As people and spreadsheets write them. True and false are 1 and 0.
double number_in(std::string_view cell, char decimal);

/// An existing file, relative to the shard's folder.
fs::path file_in(std::string_view cell, const Shard& shard);

/// Calls f with the file that a cell names, and puts the cell's place and the file before the message of an error.
template <class F>
auto read_file(const Row& row, size_t column, F f) {
  const auto read = [&](const fs::path& file) {
    return within([&] { return file.string(); }, [&] { return f(file); });
  };
  if (row.shard->is_folder()) return read(row.shard->path / row.cells[column]);
  return row.read(column, [&](const std::string& cell) { return read(file_in(cell, *row.shard)); });
}

}  // namespace tenon::tables
