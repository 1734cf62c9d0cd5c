// Builds the graph of one pass. step.cpp has the forward and backward parts, loss_terms.cpp the loss, update.cpp what
// becomes of the gradients, fetches.cpp what else the caller wants, and stage_step.cpp the passes of a pipeline's
// stage.
#pragma once

#include "core/train/step.hpp"

namespace tenon {

/// As outputs, the parts of the terms outlast the rewrites that come before differentiating.
inline constexpr const char* term_part_name = "a part of a term";

class StepBuilder : Compilation {
 public:
  StepBuilder(Pass pass, const Names& fetch, const TrainingSetup& setup, const Tensors& batch,
              TrainingVariables& variables);

  /// False if ops update initializers that were taken for constants; those are variables for the next attempt.
  bool lower_model();
  StepProgram build(Thrift thrift);

 private:
  /// An input of the graph that the session feeds.
  ir::Value* hold(const std::string& name, Tensor& tensor);
  /// Those of the source that the pass reads.
  std::vector<const ir::Value*> needed_values() const;
  ir::Value* stop_if_asked(const ir::Value& source_value, ir::Value* value);
  ir::Value* operand(const std::string& name);
  /// The sum and the weight.
  Values measure(const Measure& measure);
  void evaluate();
  void add_carried();

  /// The sum, and unless the term is undivided the weight, each times this replica's share.
  Values term_parts(const Measure& term);
  std::vector<Values> loss_terms();
  /// The same for the whole loss. Several terms are divided at once.
  Values loss_parts(const std::vector<Values>& terms);
  void accumulate_terms(const std::vector<Values>& terms);
  ir::Value* times(ir::Value* value, ir::Value* factor);
  /// `total` may be null.
  ir::Value* plus(ir::Value* total, ir::Value* more);
  ir::Value* over_replicas(ir::Value* value);

  ir::Value* ones_like(const ir::Value* loss);
  /// One for each of weights_, and then for each of `others`. Null is zero, as for a weight that an op updates.
  Values gradients_of(const Values& ys, const Values& y_gradients, const Values& others = {});
  void train();
  void add_gradients(Values gradients);

  struct Fetched {
    std::string name;
    const ir::Value* value;  ///< of the source
    bool is_gradient;
  };
  /// Lowering merges equal values and folds constant ones. So that a value has a gradient of its own, its readers get
  /// value + offset, where the offset is an input until the backward pass is made.
  struct Probe {
    ir::Value* value;
    ir::Value* offset;
  };
  void find_fetched(const Names& names);
  ir::Value* probe_if_asked(const ir::Value& source_value, ir::Value* value);
  Values probe_offsets() const;
  void add_fetched_values();
  /// `gradients` are those of the weights and then of the offsets. `divisor` may be null.
  void add_fetched_gradients(const Values& gradients, ir::Value* divisor);
  void close_probes();

  /// Adds to the tensor that `sums` keeps for weight i; with `keeps`, that tensor takes the result.
  ir::Value* add_to(Tensors& sums, size_t i, ir::Value* gradient, bool keeps);
  /// Accumulates them, updates the weights, or both, as the pass says.
  void apply(Values gradients);
  void check_before_adding(const Values& gradients);
  /// The factor of the gradients. Whatever reads it runs only if they are finite.
  ir::Value* checked_scale(const Values& gradients);
  void reduce_and_update(Values gradients);
  void update(const Values& gradients);
  ir::Value* updated(ir::Value* weight, Values operands, std::vector<ir::Attribute> attributes);
  ir::Value* optimizer_state(const std::string& name, const Tensor& type, double fill);

  void bind_received();
  void add_sent();
  void differentiate_stage();
  void finish_stage();

  bool has_replicas() const { return setup_.layout.replicas.count() > 1; }
  bool is_stage_update() const { return stage_ != nullptr && applies_gradients(pass_); }

  Pass pass_;
  const TrainingSetup& setup_;
  const Stage* stage_;  ///< null outside a pipeline
  const Tensors& batch_;
  TrainingVariables& variables_;
  std::unordered_map<const ir::Value*, Tensor*> held_;
  Values weights_;  ///< the variables that train, by name
  std::map<std::string, ir::Value*> targets_;
  std::vector<Fetched> fetched_;
  std::map<std::string, Probe> probes_;   ///< by the name in the source
  const ir::Node* loss_check_ = nullptr;  ///< ends the forward pass
};

}  // namespace tenon
