#include "frontend/tables/table.hpp"

#include <algorithm>
#include <set>

namespace tenon::tables {
namespace {

bool is_csv(const fs::path& file) {
  return std::set<std::string>{".csv", ".tsv"}.contains(lowercase(file.extension().string()));
}

bool is_jsonl(const fs::path& file) {
  return std::set<std::string>{".jsonl", ".ndjson"}.contains(lowercase(file.extension().string()));
}

std::unique_ptr<Shard> open_shard(const fs::path& path, const Strings& columns, const DataOptions& options) {
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable)) return open_folder(path, columns);
  if (is_csv(path)) return open_csv(path, columns, options);
  if (is_jsonl(path)) return open_jsonl(path, columns);
  require(fs::exists(path, unreadable), "there is no file or folder ", path.string());
  fail(path.string(), " is no table; data.arrays reads a .csv, .tsv or .jsonl file, or a folder");
}

}  // namespace

std::string Row::place(size_t column) const {
  if (shard->is_folder()) return shard->path.string();
  return text(shard->path.string(), ":", shard->label(index), ": column '", shard->columns[column], "'");
}

bool is_table(const fs::path& path) {
  std::error_code unreadable;
  return is_csv(path) || is_jsonl(path) || fs::is_directory(path, unreadable);
}

Table::Table(const std::vector<ArraySource>& sources, const Strings& columns, const DataOptions& options,
             const Shard::Visit& visit) {
  for (const ArraySource& source : sources) {
    require(source.name.empty(), source.file.string(), ": a table takes no name; data.arrays names its arrays");
    Shard& shard = *shards_.emplace_back(open_shard(source.file, columns, options));
    shard.index(visit);
    require(shard.rows() > 0 || sources.size() > 1, source.file.string(), " has no ",
            shard.is_folder() ? "images or sounds" : "rows");
    starts_.push_back(rows() + shard.rows());
  }
  require(rows() > 0, "the tables have no rows");
}

size_t Table::shard_of(int64_t number) const { return std::ranges::upper_bound(starts_, number) - starts_.begin() - 1; }

Row Table::row(int64_t number) const {
  const size_t shard = shard_of(number);
  return shards_[shard]->row(number - starts_[shard]);
}

std::string Table::label(int64_t number) const {
  const size_t shard = shard_of(number);
  const std::string label = shards_[shard]->label(number - starts_[shard]);
  if (shards_.size() == 1) return label;
  return text(shards_[shard]->path.string(), shards_[shard]->is_folder() ? "/" : ":", label);
}

std::vector<int64_t> Table::starts_of_spans(int64_t first, int64_t end, int64_t span) const {
  std::vector<int64_t> found;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    const int64_t last = std::min(end, starts_[shard + 1]) - span;
    for (int64_t row = std::max(first, starts_[shard]); row <= last; ++row) found.push_back(row);
  }
  return found;
}

std::map<std::string, std::string> Table::checksums() const {
  std::map<std::string, std::string> sums;
  for (const auto& shard : shards_) sums[shard->path.filename().string()] += shard->checksum();
  return sums;
}

}  // namespace tenon::tables
