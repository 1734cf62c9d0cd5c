// The graphs of a training session. Each is one program: forward, loss, backward and update.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/session/compilation.hpp"
#include "core/train/recipe.hpp"
#include "core/train/stages.hpp"

namespace tenon {

/// The tensors that last between steps. Programs point at them, so they are never moved or erased.
struct TrainingVariables {
  Tensors initializers;  ///< weights, and state such as running statistics; 16-bit weights are kept as float32
  Tensors optimizer;     ///< by "<weight>/<name>"
  Tensors accumulated;   ///< gradients, by weight
  Tensors partial;       ///< in a pipeline: the gradients of the micro-batches so far, by weight

  Tensor step = Tensor::filled(DType::int64, {}, 0);     ///< counts from 1
  Tensor scale = Tensor::filled(DType::float64, {}, 1);  ///< of the gradients
  std::vector<Tensor> rates;                             ///< by group
  bool restored = false;                                 ///< the optimizer's state came from an earlier run

  Tensor share = Tensor::filled(DType::float64, {}, 1);        ///< what a replica's part of the batch counts for
  Tensor loss = Tensor::filled(DType::float64, {}, 0);         ///< in a pipeline: of the whole batch,
  Tensor loss_weight = Tensor::filled(DType::float64, {}, 1);  ///< and what its sum was divided by
};

/// In a pipeline, the first three only apply the gradients that the micro-batches have left.
enum class Pass {
  update,              ///< gives the loss
  accumulate,          ///< gives the loss
  accumulated_update,  ///< gives the loss
  gradients,           ///< gives each weight's
  evaluate,            ///< gives the sum and the weight of the loss, and then of each metric, as "0", "1" ...
  infer,               ///< gives the model's outputs
  stage_forward,       ///< gives what the stage sends, as `evaluate` also does before the last stage
  stage_backward,      ///< gives the gradients of what it received, and in the last stage the parts of the loss
};

inline constexpr const char* loss_sum_name = "the sum of the loss";
inline constexpr const char* loss_weight_name = "the weight of the loss";

inline bool applies_gradients(Pass pass) {
  return pass == Pass::update || pass == Pass::accumulate || pass == Pass::accumulated_update;
}

void set_to_zero(const Tensors& sums);
/// The only element of a result.
double scalar_of(const Tensor& tensor);

struct StepProgram {
  Tensors run(const Tensors& batch, uint64_t key) const;

  std::shared_ptr<Program> program;
  std::vector<Tensor*> feeds;  ///< null for an array of the batch
};

/// What the programs of one session have in common.
struct StepSource {
  const ir::Graph& graph;  ///< in its inference form, for the passes that need that
  const Context& context;
  const Recipe& recipe;
  const std::map<std::string, size_t>& weights;  ///< each with its group
  const Setting& recompute;
  const Layout& layout;
  const Stage* stage;  ///< null outside a pipeline
};

/// `batch` gives the types of the loss's own inputs. It adds to `variables` whatever state the ops ask for.
StepProgram compile_step(Pass pass, const StepSource& source, const Tensors& batch, TrainingVariables& variables);

/// The nodes of a source graph that a loss on these values needs, and those with side effects.
std::vector<ir::Node*> nodes_for_loss(const ir::Graph& source, const Registry& registry,
                                      std::vector<const ir::Value*> values);

}  // namespace tenon
