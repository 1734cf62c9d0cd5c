// A training run's output folder.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "frontend/data/formats.hpp"

namespace tenon {

/// While it lives, no other run can use the folder.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path folder);

  std::filesystem::path model() const { return folder_ / "model.onnx"; }
  std::filesystem::path best_model() const { return folder_ / "best.onnx"; }
  std::filesystem::path metrics() const { return folder_ / "metrics.jsonl"; }
  std::filesystem::path report() const { return folder_ / "report.html"; }

  /// The newest whole checkpoint. Newer, damaged ones get a warning and the suffix `.damaged`.
  std::optional<Safetensors> newest_checkpoint() const;

  /// One of these comes before the rest. The first moves an earlier run's files, and no others, to `<folder>.N`;
  /// for a `restart`, it keeps only a run that got as far as a model or a checkpoint.
  void start(bool restart);
  /// Drops what was logged after the checkpoint.
  void resume(const Safetensors& checkpoint);

  void log(const std::string& line);
  /// Then deletes all but the newest `keep`.
  void add_checkpoint(int64_t step, Safetensors content, int64_t keep);

 private:
  class Descriptor {
   public:
    Descriptor(const std::filesystem::path& file, int flags);
    Descriptor(const Descriptor&) = delete;
    ~Descriptor();

    const int number;
  };

  std::map<int64_t, std::filesystem::path, std::greater<>> checkpoints() const;
  void open_log(int64_t length);

  std::filesystem::path folder_;
  Descriptor lock_;
  std::optional<Descriptor> log_;
  int64_t logged_bytes_ = 0;
};

}  // namespace tenon
