// Taking a batch through the replicas: each lane takes its share of the samples, through all stages.
#pragma once

#include <functional>

#include "core/train/evaluation.hpp"

namespace tenon {

/// The numbers of samples that a batch of `samples` is run in, over all replicas.
std::set<int64_t> part_sizes(int64_t samples, const Layout& layout, const Stage* stage);

/// Takes samples along axis 0 of the inputs' arrays, which must outlast the batch. A scalar goes to every part.
Batch split_along_first_axis(const Tensors& arrays, const std::vector<ValueInfo>& inputs);

/// Every replica makes one for each batch, and calls the same function of it.
class SharedStep {
 public:
  /// Runs a pass on a part of the batch, whose first sample tells its random numbers from the other parts'.
  using RunPass = std::function<Tensors(Pass, const Tensors&, int64_t first)>;

  SharedStep(const TrainingSetup& setup, TrainingVariables& variables, const Batch& batch, RunPass run);

  /// For a pass that applies gradients. Returns the loss of the whole batch, which has a weight only if the pass keeps
  /// its sum.
  Mean train(Pass pass);
  /// Of each weight, over the whole batch.
  Tensors gradients();
  /// The loss and each metric, over the whole batch.
  Tallies evaluate();

  /// A run of the batch's samples.
  struct Part {
    int64_t first;
    int64_t count;
  };

 private:
  /// Sets the variables' share to this part's, and runs the pass on it and on `received`.
  Tensors run_part(Pass pass, size_t index, Tensors received = {});
  Tensors receive_from_stage(int offset) const;
  void post_to_stage(int offset, const Tensors& tensors) const;
  /// Sets `divided` to 1 if this stage has the loss, and that is a mean.
  Mean run_micro_batches(double& divided);
  Mean train_in_stages(Pass pass);

  const TrainingSetup& setup_;
  TrainingVariables& variables_;
  const Batch& batch_;
  RunPass run_;
  std::vector<Part> parts_;  ///< this lane's
};

}  // namespace tenon
