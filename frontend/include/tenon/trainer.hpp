// The training loop. docs/training.md describes it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "tenon/session_file.hpp"

namespace tenon {

/// Batches that the caller makes. They are converted to the inputs' element types, and otherwise fed as they are.
struct BatchStream {
  explicit operator bool() const { return next != nullptr; }

  /// Goes back to the first batch. Each epoch begins with it, and each validation.
  std::function<void()> start;
  /// Gives a batch that owns its arrays, or at the end nothing.
  std::function<std::optional<Tensors>()> next;
  int64_t count = 0;  ///< of batches, if it is known
};

struct FitOptions {
  /// Samples along axis 0, in place of the files that `data` names.
  Tensors train;
  Tensors validation;
  /// Continues from the newest whole checkpoint in the output folder, if there is one.
  bool resume = false;
  bool show_progress = true;
  /// Asked after each step. On true, fit() writes a checkpoint and returns.
  std::function<bool()> should_stop;
  /// Is given each line of metrics.jsonl.
  std::function<void(const std::string&)> on_record;
  /// Asked after each step. On true, the run ends as by early stopping, and its model is written.
  std::function<bool()> should_finish;
  /// In place of samples.
  BatchStream train_batches;
  BatchStream validation_batches;
  /// Is given what was learned from a table, for the DataOptions of a later evaluate().
  std::function<void(const std::string&)> on_learned;
};

enum class FitEnd { finished, stopped_early, interrupted };

/// Trains as `settings` say, and writes their output folder, if they have one. An error during the run leaves a
/// checkpoint of the last step that was done.
FitEnd fit(TrainingSession& session, const SessionFile& settings, const FitOptions& options = {});

/// "val_loss", "val_accuracy" and so on over `arrays`, or without any, over the validation files.
std::map<std::string, double> evaluate(TrainingSession& session, const SessionFile& settings,
                                       const Tensors& arrays = {});
/// The same over batches.
std::map<std::string, double> evaluate_batches(TrainingSession& session, const SessionFile& settings,
                                               const BatchStream& batches);

/// Saves the session's shipped_model(), or to a .safetensors file its parameters. A state that is not finite is
/// refused.
void save_finite_model(const TrainingSession& session, const std::filesystem::path& file,
                       const SessionOptions& options = {});

/// The session's state alone, for a loop of the caller's own. Loading takes the checkpoints of fit() too. A state
/// that is not finite is refused.
void save_checkpoint(const TrainingSession& session, const std::filesystem::path& file);
void load_checkpoint(TrainingSession& session, const std::filesystem::path& file);

}  // namespace tenon
