// CSV and TSV files, as spreadsheets save them.
#include <csv.h>

#include <algorithm>

#include "frontend/tables/cells.hpp"
#include "frontend/tables/text_shard.hpp"
#include "frontend/text/unicode.hpp"

namespace tenon::tables {
namespace {

/// Titles and notes may stand above the header.
constexpr int64_t most_lines_above_header = 1000;
constexpr size_t max_cells = size_t{1} << 20;
/// libcsv enlarges its buffer by a fixed amount.
constexpr size_t least_buffer_step = 256;

/// Whether some cell of this line starts with a quote. If none does, a quote is an ordinary character, as in 5" nail.
bool opens_a_quote(std::string_view line, char delimiter) {
  for (size_t at = line.find('"'); at != std::string_view::npos; at = line.find('"', at + 1)) {
    const size_t before = line.substr(0, at).find_last_not_of(delimiter == '\t'  ? " "
                                                              : delimiter == ' ' ? "\t"
                                                                                 : " \t");
    if (before == std::string_view::npos || line[before] == delimiter) return true;
  }
  return false;
}

class RowParser {
 public:
  explicit RowParser(char delimiter) : delimiter_(delimiter) {
    csv_init(&parser_, 0);
    csv_set_delim(&parser_, delimiter);
  }
  RowParser(const RowParser&) = delete;
  ~RowParser() { csv_free(&parser_); }

  /// Takes one row off the front of `chars`. It is given a line at a time, and always with LF as the line's end.
  Strings take(std::string_view& chars) && {
    size_t taken = 0;
    do {
      const std::string_view line = first_line(chars);
      if (taken == 0 && opens_a_quote(line, delimiter_)) csv_set_opts(&parser_, CSV_STRICT);
      taken += line.size();
      require(taken <= max_row_bytes + 2, "the row is longer than the limit of ", max_row_bytes >> 20,
              " MiB; is a quote not closed?");
      csv_set_blk_size(&parser_, std::max(taken, least_buffer_step));
      feed(line.substr(0, line.find_last_not_of("\r\n") + 1));
      feed("\n");
      chars.remove_prefix(line.size());
    } while (is_open() && !chars.empty());
    require(!is_open(), "a quote is not closed");
    require(cells_.size() <= max_cells, "the row has more than the limit of ", max_cells, " cells");
    return std::move(cells_);
  }

 private:
  /// A line end that does not end the row is within quotes. libcsv reports nothing for a blank line.
  bool is_open() const { return !has_ended_ && csv_get_opts(const_cast<csv_parser*>(&parser_)) == CSV_STRICT; }

  void feed(std::string_view chars) {
    if (chars.empty()) return;
    const auto add_cell = [](void* cell, size_t size, void* self) {
      Strings& cells = static_cast<RowParser*>(self)->cells_;
      if (cells.size() <= max_cells) cells.emplace_back(std::string_view(static_cast<const char*>(cell), size));
    };
    const auto end_row = [](int /*character*/, void* self) { static_cast<RowParser*>(self)->has_ended_ = true; };
    if (csv_parse(&parser_, chars.data(), chars.size(), add_cell, end_row, this) == chars.size()) return;
    require(csv_error(&parser_) == CSV_EPARSE, "out of memory");
    fail("cell ", cells_.size() + 1, " has a stray quote; put such a cell in quotes, and double those inside it");
  }

  char delimiter_;
  csv_parser parser_{};
  Strings cells_;
  bool has_ended_ = false;
};

bool is_blank(const std::string& cell) {
  if (!cell.empty() && cell[0] > ' ') return false;
  return language::valid_length(cell) == cell.size() && language::without_leading_space(cell).empty();
}

/// A row, and how well it would do as the header.
struct Heading {
  Strings cells;
  Strings keys;
  char delimiter = ',';
  int64_t line = 1;
  size_t end = 0;
  size_t found = 0;      ///< how many of the columns it has
  size_t mentioned = 0;  ///< how many its only cell holds, as under a wrong delimiter
};

class CsvShard : public TextShard {
 public:
  CsvShard(const fs::path& file, Strings wanted, const DataOptions& options)
      : TextShard(file, std::move(wanted)), decimal_(options.decimal) {
    // A header of one cell fits them all, and then the first is taken.
    delimiters_ = lowercase(file.extension().string()) == ".tsv" ? "\t,;" : decimal_ == ',' ? ";,\t" : ",;\t";
    if (options.delimiter != 0) delimiters_ = options.delimiter;
    for (const std::string& column : columns) keys_.push_back(column_key(column));
  }

  char decimal() const override { return decimal_; }

 private:
  Heading heading_at(std::string_view chars, size_t offset, int64_t line, char delimiter) const {
    Heading heading{.delimiter = delimiter, .line = line};
    std::string_view rest = chars.substr(offset);
    try {
      heading.cells = RowParser(delimiter).take(rest);
    } catch (const Error&) {
      return heading;  // under another delimiter, or in a title, quotes need not make sense
    }
    heading.end = chars.size() - rest.size();
    for (const std::string& cell : heading.cells) heading.keys.push_back(column_key(cell));
    Strings sorted = heading.keys;
    std::ranges::sort(sorted);
    const std::string whole = heading.keys.size() == 1 ? heading.keys[0] : "";
    for (const std::string& key : keys_) {
      heading.found += std::ranges::binary_search(sorted, key) ? 1 : 0;
      heading.mentioned += whole.find(key) != std::string::npos ? 1 : 0;
    }
    return heading;
  }

  size_t read_header(std::string_view chars) override {
    const auto merit = [&](const Heading& of) {
      return std::tuple(of.found, of.mentioned == keys_.size(), of.cells.size());
    };
    size_t offset = 0;
    for (int64_t line = 1; offset < chars.size() && line <= most_lines_above_header; ++line) {
      const auto place = [&] { return text(path.string(), ":", line); };
      const size_t line_bytes = within(place, [&] { return first_line(chars.substr(offset)).size(); });
      for (const char delimiter : delimiters_) {
        Heading heading = heading_at(chars, offset, line, delimiter);
        if (merit(heading) > merit(header_)) header_ = std::move(heading);
      }
      if (header_.found == columns.size()) break;
      offset += line_bytes;
    }
    within([&] { return text(path.string(), ":", header_.line); }, [&] { find_columns(); });
    return header_.end;
  }

  void find_columns() {
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto count = std::ranges::count(header_.keys, keys_[i]);
      require(count < 2, "the header has ", count, " columns named '", columns[i], "'");
      positions_.push_back(std::ranges::find(header_.keys, keys_[i]) - header_.keys.begin());
      if (count == 1) continue;
      Strings names;
      for (const std::string& cell : header_.cells) {
        require_utf8(cell);
        if (names.size() < 50) names.push_back(in_quotes(cell));
      }
      fail("there is no column '", columns[i], "'; the likeliest header has ", names.empty() ? "none" : join(names),
           names.size() == 1 ? ". If another character than , ; or a tab separates them, set data.delimiter" : "");
    }
  }

  Strings take_row(std::string_view& chars) const override {
    Strings all = RowParser(header_.delimiter).take(chars);
    // Files that were joined repeat the header.
    if (all.size() > 1 && all == header_.cells) return {};
    while (!all.empty() && is_blank(all.back())) all.pop_back();
    if (all.empty()) return {};
    if (all.size() > header_.cells.size()) {
      fail("the row has ", all.size(), " cells, and the header ", header_.cells.size(), "; a cell that holds ",
           header_.delimiter == '\t' ? "a tab" : text("a '", std::string(1, header_.delimiter), "'"), " needs quotes");
    }
    all.resize(header_.cells.size());
    Strings cells;
    cells.reserve(positions_.size());
    for (const size_t position : positions_) cells.push_back(std::move(all[position]));
    return cells;
  }

  char decimal_;
  std::string delimiters_;
  Strings keys_;
  Heading header_;
  std::vector<size_t> positions_;
};

}  // namespace

std::unique_ptr<Shard> open_csv(const fs::path& file, const Strings& columns, const DataOptions& options) {
  return std::make_unique<CsvShard>(file, columns, options);
}

}  // namespace tenon::tables
