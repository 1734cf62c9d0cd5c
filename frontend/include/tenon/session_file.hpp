// Session files, and the same settings given in Python or C++. docs/session-file.md has their meanings.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/data_options.hpp"
#include "tenon/training.hpp"

namespace tenon {

/// As PyTorch's ReduceLROnPlateau, with a relative threshold. It counts validations.
struct Plateau {
  double factor = 0.1;
  int64_t patience = 10;
  double threshold = 1e-4;
  int64_t cooldown = 0;
  double min_lr = 0;
};

struct Schedule {
  enum class Type { constant, linear, cosine, step, plateau };

  /// What multiplies the learning rate when `done` of `total` steps are done. A plateau's drops come on top.
  double factor(int64_t done, int64_t total) const;
  bool needs_total() const { return type == Type::linear || type == Type::cosine; }

  Type type = Type::constant;
  int64_t warmup_steps = 0;
  int64_t step_size = 1;
  double gamma = 0.1;
  Plateau plateau;
};

/// `best:` and `early_stopping:`, which follow one validation result.
struct Monitor {
  std::string metric;  ///< "val_loss"; empty if neither key is given
  bool maximize = false;
  int64_t patience = 0;  ///< 0: never stop early
  double min_delta = 0;
  bool follows_metric = false;  ///< the metric's own direction holds, and not `maximize`
};

/// The keys under `train:` that drive the loop.
struct LoopOptions {
  Schedule schedule;
  int64_t epochs = 1;
  int64_t steps = 0;  ///< 0: as many as the epochs take
  int64_t accumulate = 1;
  int64_t validate_every = 0;    ///< steps; 0: after each epoch
  int64_t checkpoint_every = 0;  ///< steps; 0: by the clock
  int64_t checkpoints_kept = 2;
  Monitor monitor;
  bool tensorboard = false;
};

/// Checked settings. What depends on the model or the packs is checked by the session that reads it.
struct SessionFile {
  explicit SessionFile(Setting tree = {});
  /// `overrides` are written "train.optimizer.lr=0.1".
  static SessionFile load(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});

  /// Loads `model`, which must be given. With `adapter`, use load_adapted_model() of tenon/tuning.hpp instead.
  Model load_model() const;

  Setting settings;  ///< as they were written
  std::filesystem::path model;
  std::filesystem::path adapter;  ///< empty for none
  std::filesystem::path output;   ///< empty: training writes nothing
  SessionOptions options;
  TrainingOptions training;
  DataOptions data;
  LoopOptions loop;
};

/// Whether the name ends in .yaml or .yml.
bool is_session_file(const std::filesystem::path& file);

/// A session file's settings, not yet checked, with its paths made relative to the current folder.
Setting read_session_file(const std::filesystem::path& file);

/// Applies one "KEY.PATH=VALUE". Errors say that it came from `origin`.
void set_assignment(Setting& tree, std::string_view assignment, const std::string& origin = "--set");

/// Sets a key of the top level, of `train` or of `data`, by its name alone. The `train` under `data` is "data.train".
void set_keyword(Setting& tree, const std::string& name, Setting value);

}  // namespace tenon
