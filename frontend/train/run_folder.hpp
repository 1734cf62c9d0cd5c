// A training run's output folder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "frontend/data/formats.hpp"
#include "frontend/train/run_files.hpp"

namespace tenon {

/// While it lives, no other run can use the folder. It touches no file that a run did not write.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path folder);

  std::filesystem::path model() const { return folder_ / run_file::model; }
  std::filesystem::path metrics() const { return folder_ / run_file::metrics; }
  std::filesystem::path report() const { return folder_ / run_file::report; }
  std::filesystem::path learned() const { return folder_ / run_file::learned; }
  std::filesystem::path events() const { return folder_ / run_file::events; }

  /// The newest whole checkpoint. Newer, damaged ones get a warning and the suffix `.damaged`.
  std::optional<Safetensors> newest_checkpoint() const;

  /// One of these comes before the rest. The first moves an earlier run's files to `<folder>.N`;
  /// for a `restart`, it keeps only a run that got as far as a model or a checkpoint.
  void start(bool restart);
  /// Drops what was logged after the checkpoint.
  void resume(const Safetensors& checkpoint);

  void log(const std::string& line);
  void add_checkpoint(int64_t step, Safetensors content);
  /// Deletes all but the newest `count`.
  void keep_checkpoints(int64_t count) const;

 private:
  class Descriptor {
   public:
    Descriptor(const std::filesystem::path& file, int flags);
    Descriptor(const Descriptor&) = delete;
    ~Descriptor();

    const int number;
  };

  void open_log(int64_t length);

  std::filesystem::path folder_;
  Descriptor lock_;
  std::optional<Descriptor> log_;
  int64_t logged_bytes_ = 0;
};

}  // namespace tenon
