// Rows of text, from CSV and JSONL files and from folders. Only where each row starts is kept in memory.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "frontend/data/formats.hpp"
#include "tenon/data_options.hpp"
#include "tenon/support/text.hpp"

namespace tenon::tables {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

class Shard;

/// The cells of the columns that were asked for.
struct Row {
  /// Calls f with a cell, and puts its place before the message of an error.
  template <class F>
  decltype(auto) read(size_t column, F f) const {
    return within([&] { return place(column); }, [&]() -> decltype(auto) { return f(cells[column]); });
  }
  std::string place(size_t column) const;

  const Shard* shard;
  int64_t index;  ///< in the shard
  Strings cells;
};

/// One file or folder. After index(), any number of threads may read it.
class Shard {
 public:
  using Visit = std::function<void(const Row&)>;

  Shard(fs::path source, Strings wanted) : path(std::move(source)), columns(std::move(wanted)) {}
  virtual ~Shard() = default;

  /// Finds the rows, and shows each to `visit`.
  virtual void index(const Visit& visit) = 0;
  virtual int64_t rows() const = 0;
  virtual Row row(int64_t index) const = 0;

  /// By what a user finds a row: its line, or in a folder its file.
  virtual std::string label(int64_t index) const = 0;
  virtual bool is_folder() const { return false; }
  virtual char decimal() const { return '.'; }
  virtual std::string checksum() const = 0;

  const fs::path path;
  const Strings columns;
};

std::unique_ptr<Shard> open_csv(const fs::path& file, const Strings& columns, const DataOptions& options);
std::unique_ptr<Shard> open_jsonl(const fs::path& file, const Strings& columns);
std::unique_ptr<Shard> open_folder(const fs::path& folder, const Strings& columns);

/// By its extension, or because it is a folder.
bool is_table(const fs::path& path);

/// The rows of some shards, numbered through.
class Table {
 public:
  Table(const std::vector<ArraySource>& sources, const Strings& columns, const DataOptions& options,
        const Shard::Visit& visit);

  int64_t rows() const { return starts_.back(); }
  Row row(int64_t number) const;
  std::string label(int64_t number) const;
  const Shard& first_shard() const { return *shards_[0]; }

  /// The rows from `first` to `end` at which `span` rows start that lie within those, and within one shard.
  std::vector<int64_t> starts_of_spans(int64_t first, int64_t end, int64_t span) const;
  /// By each shard's name.
  std::map<std::string, std::string> checksums() const;

 private:
  size_t shard_of(int64_t number) const;

  std::vector<std::unique_ptr<Shard>> shards_;
  std::vector<int64_t> starts_ = {0};  ///< of each shard's rows, and then their end
};

}  // namespace tenon::tables
