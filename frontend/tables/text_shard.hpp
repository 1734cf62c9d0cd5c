// What CSV and JSONL files share: a mapped file of lines, in which rows are found once and parsed when they are read.
#pragma once

#include "frontend/tables/table.hpp"

namespace tenon::tables {

inline constexpr size_t max_row_bytes = size_t{16} << 20;

/// The first line, with its end: LF, CR LF or CR. Fails at the limit of a row.
std::string_view first_line(std::string_view chars);

class TextShard : public Shard {
 public:
  TextShard(const fs::path& file, Strings wanted);

  void index(const Visit& visit) final;
  int64_t rows() const final { return std::ssize(starts_); }
  Row row(int64_t index) const final;
  std::string label(int64_t index) const final { return to_text(starts_[index].line); }
  std::string checksum() const final;

 protected:
  /// Returns how many bytes come before the rows.
  virtual size_t read_header(std::string_view /*chars*/) { return 0; }
  /// Takes a row off the front of `chars`, and returns its cells. One that is to be skipped has none.
  virtual Strings take_row(std::string_view& chars) const = 0;

 private:
  struct Start {
    size_t offset;
    int64_t line;
  };

  Strings take_row_at(int64_t line, std::string_view& chars) const;

  Bytes bytes_;
  std::vector<Start> starts_;
};

}  // namespace tenon::tables
