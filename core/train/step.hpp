// The graphs of a training session. Each is one program: forward, loss, backward and update.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/session/compilation.hpp"
#include "core/train/trained_model.hpp"

namespace tenon {

using Names = std::vector<std::string>;

/// The tensors that last between steps. Programs point at them, so they are never moved or erased.
struct TrainingVariables {
  Tensors initializers;  ///< weights, and state such as running statistics; 16-bit weights are kept as float32
  Tensors optimizer;     ///< by "<weight>/<name>"
  Tensors accumulated;   ///< gradients, by weight
  Tensors partial;       ///< in a pipeline: the gradients of the micro-batches so far, by weight

  struct TermSums {
    Tensors gradients;
    Tensor loss = Tensor::filled(DType::float64, {}, 0);
    Tensor weight = Tensor::filled(DType::float64, {}, 0);
  };
  std::map<size_t, TermSums> accumulated_terms;  ///< in place of `accumulated`, if each term counts its own targets

  Tensor step = Tensor::filled(DType::int64, {}, 0);              ///< counts from 1
  Tensor scale = Tensor::filled(DType::float64, {}, 1);           ///< of the gradients
  Tensor earlier_weight = Tensor::filled(DType::float64, {}, 0);  ///< the targets of the batches that are accumulated
  std::vector<Tensor> rates;                                      ///< by group
  bool restored = false;                                          ///< the optimizer's state came from an earlier run

  Tensor share = Tensor::filled(DType::float64, {}, 1);             ///< what a replica's part of the batch counts for
  Tensor share_of_samples = Tensor::filled(DType::float64, {}, 1);  ///< the same, in a loss that the model averages
  Tensor loss = Tensor::filled(DType::float64, {}, 0);              ///< in a pipeline: of the whole batch,
  Tensor loss_weight = Tensor::filled(DType::float64, {}, 1);       ///< and what its sum was divided by
};

/// In a pipeline, the first three only apply the gradients that the micro-batches have left.
enum class Pass {
  update,              ///< gives the loss
  accumulate,          ///< gives the loss
  accumulated_update,  ///< gives the loss
  gradients,           ///< gives each weight's
  dry,                 ///< gives the loss, and changes nothing
  evaluate,            ///< gives the sum and the weight of each of the measures, as "0", "1" ...
  infer,               ///< gives the model's outputs, unless it is to fetch values
  stage_forward,       ///< gives what the stage sends, as `evaluate` also does before the last stage
  stage_backward,      ///< gives the gradients of what it received, and in the last stage the parts of the loss
};

inline constexpr const char* loss_sum_name = "the sum of the loss";
inline constexpr const char* loss_weight_name = "the weight of the loss";

/// What a pass calls the next value of a carried input.
inline std::string next_value_name(const Carried& carried) { return "the next " + carried.input.name; }

/// What a pass calls a value that the caller has asked for.
inline std::string fetched_name(const std::string& name) { return "the fetched " + name; }

inline bool is_inference(Pass pass) { return pass == Pass::evaluate || pass == Pass::infer; }

inline bool applies_gradients(Pass pass) {
  return pass == Pass::update || pass == Pass::accumulate || pass == Pass::accumulated_update;
}

/// Whether a pass gives, and differentiates, the sum of the loss and not its mean.
inline bool keeps_sum(Pass pass, const Recipe& recipe) {
  return recipe.accumulates_by_targets && (pass == Pass::accumulate || pass == Pass::accumulated_update);
}

void set_to_zero(const Tensors& sums);
/// The only element of a result.
double scalar_of(const Tensor& tensor);

struct StepProgram {
  Tensors run(const Tensors& batch, uint64_t key) const;

  std::shared_ptr<Program> program;
  std::vector<Tensor*> feeds;  ///< null for an array of the batch
};

/// What a session trains, and how. All its programs follow from it.
struct TrainingSetup {
  TrainingSetup(const Model& source, const SessionOptions& options, const TrainingOptions& training);

  Context context;
  Layout layout;
  Recipe recipe;
  Setting recompute;
  TrainedModel model;
};

/// A session's programs, each compiled when it is first needed.
class StepPrograms {
 public:
  /// `batch` gives the types of the loss's own inputs. It adds to `variables` whatever state the ops ask for.
  const StepProgram& get(Pass pass, const Names& fetch, const TrainingSetup& setup, const Tensors& batch,
                         TrainingVariables& variables);
  /// Needed when a tensor joins the variables or leaves them.
  void clear() { by_signature_.clear(); }
  /// Has the programs compiled anew, to need less of a memory limit. False if they already need the least.
  bool become_thriftier();

 private:
  using Signature = std::pair<std::vector<int>, Names>;  // the pass and the types of the targets, and what it fetches
  std::map<Signature, StepProgram> by_signature_;
  Thrift thrift_ = Thrift::gradients;
};

/// The nodes of a source graph that a loss on these values needs, and those with side effects.
std::vector<ir::Node*> nodes_for_loss(const ir::Graph& source, const Registry& registry,
                                      std::vector<const ir::Value*> values);

}  // namespace tenon
