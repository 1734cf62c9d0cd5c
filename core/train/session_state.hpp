// The parts of a TrainingSession. training.cpp takes its steps, and saved_state.cpp reads and replaces its tensors.
#pragma once

#include "core/train/shared_step.hpp"

namespace tenon {

/// How far the training has come.
struct StepCounts {
  int64_t steps_done = 0;
  int64_t batches_accumulated = 0;
  Mean accumulated_loss;       ///< weighed by batches or by targets
  double rate_multiplier = 1;  ///< from set_learning_rate()
  double rate_factor = 1;
};

/// The values that one series of batches carries, by input; none at its start.
class CarriedValues {
 public:
  /// The batch, with the state that it starts from. A smaller batch goes on from the first samples' state.
  Tensors added_to(Tensors batch, const std::vector<Carried>& carried) const;
  /// Takes the next values out of a pass's results.
  void advance(Tensors& results, const std::vector<Carried>& carried);

  Tensors values;
};

/// The names that a caller wants from a pass, and then their values.
struct Fetch {
  Names names;
  Tensors values;
};

class TrainingSession::State {
 public:
  State(const Model& source, const SessionOptions& options, const TrainingOptions& training);

  Batch as_batch(const Tensors& arrays) const;
  SharedStep share(const Batch& batch, Fetch& fetch);
  Tensors run(Fetch& fetch, Pass pass, const Tensors& batch, int64_t first_sample);
  /// The batch's loss, weighed as accumulating needs it.
  Mean train(Pass pass, const Batch& batch, Fetch& fetch);
  StepResult accumulate(const Batch& batch, Fetch fetch);
  StepResult step(const Batch& batch, Fetch fetch);
  /// Gives every replica the running statistics that are saved, for the model's inference form.
  void align_statistics();
  void forget_accumulated();
  void set_seed(uint64_t seed);

  TrainingSetup setup;
  TrainingVariables variables;
  StepPrograms programs;
  StepCounts progress;
  CarriedValues training_values;
  CarriedValues validation_values;
  Tallies validation_tallies;
  bool is_validating = false;

 private:
  int threads_;
  uint64_t seed_;
  int64_t steps_before_seed_ = 0;
  bool statistics_differ_ = false;  // between replicas
};

}  // namespace tenon
