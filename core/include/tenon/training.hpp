// Training a model, a step at a time.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tenon/replicas.hpp"
#include "tenon/session.hpp"

namespace tenon {

/// The keys under `train:` that shape the step's graph; docs/session-file.md gives their meanings.
struct TrainingOptions {
  Setting loss;
  Setting optimizer;
  Setting init;
  Setting freeze;
  Setting trainable;
  Setting metrics;
  Setting clip_grad_norm;
  Setting recompute;
  Setting shard_optimizer;
  Setting pipeline;
  int replicas = 1;  ///< more: the processes that mpirun or srun started, which must be as many
  Setting accumulate_by;
  Setting stop_gradient;
  Setting tie_weights;
  Setting lora;  ///< this and `head` change the model, which open_training() in tenon/tuning.hpp does
  Setting head;
};

/// Why an initializer trains, or does not.
struct WeightInfo {
  ValueInfo value;
  bool trains = false;
  std::string reason;
  std::vector<std::string> aliases;  ///< its names before the export, which patterns match too
};

/// A mean in two parts, so that batches combine exactly. A loss that is a sum has the weight 0.
struct Mean {
  double value() const { return weight == 0 ? sum : sum / weight; }
  Mean& operator+=(const Mean& more) { return *this = {sum + more.sum, weight + more.weight}; }

  double sum = 0;
  double weight = 0;
};

/// A batch of which a session takes only the samples that its replica needs.
struct Batch {
  using Take = std::function<Tensors(int64_t first, int64_t count)>;
  Batch(int64_t sample_count, Take taker) : samples(sample_count), take(std::move(taker)) {}

  int64_t samples;
  Take take;  ///< its arrays need last only until the next call
};

/// What a training step gives back.
struct StepResult {
  double loss = 0;
  Tensors fetched;
};

/// One thread uses it at a time. A batch holds an array for each of inputs(), with exactly the model's element type;
/// other arrays are ignored. A call that fails, as on a loss that is not finite, leaves the weights as they were.
///
/// With replicas, each makes the same calls with the same whole batches, whose samples lie along axis 0, and gets the
/// same results. docs/distributed.md has more.
class TrainingSession {
 public:
  TrainingSession(const Model& model, const SessionOptions& options, const TrainingOptions& training);
  TrainingSession(TrainingSession&&) noexcept;
  TrainingSession& operator=(TrainingSession&&) noexcept;
  ~TrainingSession();

  /// The model's inputs that the loss and the metrics need, but for those that are state, and then their own.
  const std::vector<ValueInfo>& inputs() const;
  /// Every float initializer.
  const std::vector<WeightInfo>& initializers() const;
  const Replicas& replicas() const;
  /// The numbers of samples that the model runs on when the replicas share a batch of this many.
  std::set<int64_t> part_sizes(int64_t samples) const;

  /// Adds a batch's gradients to the coming step, and returns its loss.
  double accumulate(const Tensors& batch);
  double accumulate(const Batch& batch);
  /// Updates the weights by the mean gradient of this batch and those accumulated, and returns their mean loss.
  /// With `accumulate_by: targets`, each batch counts for its number of targets.
  double step(const Tensors& batch);
  double step(const Batch& batch);
  /// The same, and from the same run the values that `fetch` names, as they were before the update: any value of the
  /// model, and as `X.grad` the gradient of this batch's loss for a float X. A replica gets those of its own samples.
  StepResult accumulate(const Tensors& batch, const std::vector<std::string>& fetch);
  StepResult step(const Tensors& batch, const std::vector<std::string>& fetch);
  /// What such a step would give, with no change to the session.
  StepResult dry_step(const Tensors& batch, const std::vector<std::string>& fetch);
  int64_t steps_done() const;
  /// Starts the random ops afresh, as in a new session with that seed. state() does not hold it.
  void set_seed(uint64_t seed);
  /// With the option `state`, steps and evaluations each carry values from batch to batch. These start them afresh.
  void start_epoch();
  void start_validation();

  /// The optimizer's rate, and the factor by which a schedule multiplies it.
  double learning_rate() const;
  void set_learning_rate(double rate);
  void set_rate_factor(double factor);
  /// Replaces the option `optimizer`, and keeps the optimizer's state. Once there is state, the type must stay.
  void set_optimizer(const Setting& optimizer);

  /// "loss" and each metric, from the model's inference form.
  std::map<std::string, Mean> evaluate(const Tensors& batch);
  std::map<std::string, Mean> evaluate(const Batch& batch);
  /// The results over all batches since start_validation(). They are exact for what is no mean too, as F1 is not.
  std::map<std::string, double> finish_validation();
  /// Of one of those results. A metric's pack declares it.
  bool lower_is_better(const std::string& result) const;
  /// Each weight's gradient, with no update.
  Tensors gradients(const Tensors& batch);
  /// Inference with the current weights, on exactly the model's inputs.
  Tensors run(const Tensors& inputs);
  /// The same for any values of the model, which needs only the inputs that they depend on.
  Tensors run(const Tensors& inputs, const std::vector<std::string>& fetch);
  const std::vector<ValueInfo>& model_inputs() const;
  const std::vector<ValueInfo>& model_outputs() const;
  /// The terms of the loss that the model computes itself, if a metric shows that another of its values is the result.
  std::vector<std::string> dispensable_losses() const;
  /// Frees the compiled steps, with their packed weights and their working memory. A later call compiles them again.
  void release_programs();

  /// Copies of the weights that train, under the file's names.
  Tensors weights() const;
  void set_weights(const Tensors& weights);

  /// All that a later step depends on, between steps: weights, running statistics, the optimizer's state, carried
  /// values and the counters. The tensors are the session's own, and the next step changes them. Of several replicas,
  /// only replica 0 gets them and only its are read; they do not depend on the number of replicas.
  Tensors state() const;
  void set_state(const Tensors& state);

  /// The input model in its inference form, with the current weights.
  Model model() const;
  /// Saves that model, which only replica 0 puts together and writes.
  void save(const std::filesystem::path& file) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tenon
