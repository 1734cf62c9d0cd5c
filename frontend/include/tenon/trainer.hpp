// The training loop. docs/training.md describes it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "tenon/session_file.hpp"

namespace tenon {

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
};

enum class FitEnd { finished, stopped_early, interrupted };

/// Trains as `settings` say, and writes their output folder, if they have one. An error during the run leaves a
/// checkpoint of the last step that was done.
FitEnd fit(TrainingSession& session, const SessionFile& settings, const FitOptions& options = {});

/// "val_loss", "val_accuracy" and so on over `arrays`, or without any, over the validation files.
std::map<std::string, double> evaluate(TrainingSession& session, const SessionFile& settings,
                                       const Tensors& arrays = {});

/// As TrainingSession::save, but a state that is not finite is refused.
void save_finite_model(const TrainingSession& session, const std::filesystem::path& file);

/// The session's state alone, for a loop of the caller's own. Loading takes the checkpoints of fit() too. A state
/// that is not finite is refused.
void save_checkpoint(const TrainingSession& session, const std::filesystem::path& file);
void load_checkpoint(TrainingSession& session, const std::filesystem::path& file);

}  // namespace tenon
