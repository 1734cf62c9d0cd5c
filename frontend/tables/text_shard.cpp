#include "frontend/tables/text_shard.hpp"

#include <algorithm>

#include "frontend/data/samples.hpp"
#include "frontend/data/watched_file.hpp"
#include "frontend/tables/cells.hpp"

namespace tenon::tables {
namespace {

int64_t line_ends_in(std::string_view chars) {
  int64_t count = 0;
  for (size_t i = 0; i < chars.size(); ++i) {
    if (chars[i] == '\n' || (chars[i] == '\r' && !chars.substr(i).starts_with("\r\n"))) ++count;
  }
  return count;
}

void require_text(std::string_view chars) {
  require(!chars.empty(), "the file is empty");
  require(!chars.starts_with("version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
  require(!chars.starts_with("PK\x03\x04"), "it is a workbook or an archive; save the sheet as CSV in UTF-8");
  require(!chars.starts_with("\x1f\x8b"), "it is compressed; unpack it first");
  const bool is_wide = chars.starts_with("\xFF\xFE") || chars.starts_with("\xFE\xFF") ||
                       chars.substr(0, 4).find('\0') != std::string_view::npos;
  require(!is_wide, "its encoding is UTF-16 or UTF-32; save it as UTF-8");
}

}  // namespace

std::string_view first_line(std::string_view chars) {
  const std::string_view allowed = chars.substr(0, max_row_bytes + 1);
  const size_t end = std::ranges::find_if(allowed, [](char c) { return c == '\n' || c == '\r'; }) - allowed.begin();
  require(end <= max_row_bytes, "the line is longer than the limit of ", max_row_bytes >> 20, " MiB");
  return chars.substr(0, end + (chars.substr(end).starts_with("\r\n") ? 2 : 1));
}

TextShard::TextShard(const fs::path& file, Strings wanted)
    : Shard(file, std::move(wanted)), bytes_(map_watched(file)) {}

void TextShard::index(const Visit& visit) {
  read_unchanged(bytes_.owner, [&] {
    std::string_view rest = bytes_.view;
    within([&] { return path.string(); }, [&] { require_text(rest); });
    if (rest.starts_with(byte_order_mark)) rest.remove_prefix(byte_order_mark.size());
    const size_t header_bytes = read_header(rest);
    int64_t line = 1 + line_ends_in(rest.substr(0, header_bytes));
    rest.remove_prefix(header_bytes);

    while (!rest.empty()) {
      const std::string_view before = rest;
      const Row found{this, rows(), take_row_at(line, rest)};
      if (!found.cells.empty()) {
        starts_.push_back({bytes_.view.size() - before.size(), line});
        visit(found);
      }
      line += line_ends_in(before.substr(0, before.size() - rest.size()));
    }
  });
}

Strings TextShard::take_row_at(int64_t line, std::string_view& chars) const {
  return within([&] { return text(path.string(), ":", line); }, [&] { return take_row(chars); });
}

Row TextShard::row(int64_t index) const {
  Row found{this, index};
  std::string_view rest = bytes_.view.substr(starts_[index].offset);
  read_unchanged(bytes_.owner, [&] { found.cells = take_row_at(starts_[index].line, rest); });
  require(!found.cells.empty(), path.string(), " was changed while it was in use");
  return found;
}

std::string TextShard::checksum() const {
  return checksum_of(Tensor::wrap(DType::uint8, {std::ssize(bytes_.view)}, bytes_.view.data(), bytes_.owner));
}

}  // namespace tenon::tables
