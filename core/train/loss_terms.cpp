// The loss of a step, from its terms.
#include "core/train/step_builder.hpp"

namespace tenon {

using ir::Value;

Values StepBuilder::term_parts(const Measure& term) {
  Values parts = measure(term);
  if (term.op == nullptr || (parts[1]->is_constant() && scalar_of(parts[1]->type) == 0)) parts.pop_back();
  if (term.factor != 1) parts[0] = times(parts[0], emitter.constant(Tensor::filled(DType::float64, {}, term.factor)));
  if (!has_replicas()) return parts;
  Value* share = hold("", term.op != nullptr ? variables_.share : variables_.share_of_samples);
  for (Value*& part : parts) part = times(part, share);
  return parts;
}

std::vector<Values> StepBuilder::loss_terms() {
  std::vector<Values> terms;
  for (const Measure& term : setup_.recipe.losses) terms.push_back(term_parts(term));
  return terms;
}

Value* StepBuilder::times(Value* value, Value* factor) {
  return emitter.emit_role("multiply", {value, emitter.cast(factor, value->type.dtype())});
}

Value* StepBuilder::plus(Value* total, Value* more) {
  return total == nullptr ? more : emitter.emit_role("add", {total, emitter.cast(more, total->type.dtype())});
}

Value* StepBuilder::over_replicas(Value* value) {
  return has_replicas() ? emitter.emit_role("all_reduce", {value}) : value;
}

Values StepBuilder::loss_parts(const std::vector<Values>& terms) {
  if (terms.size() == 1) return terms[0];
  Value* loss = nullptr;
  for (const Values& parts : terms) {
    Value* mean = parts.size() > 1 ? emitter.emit_role("divide", {parts[0], over_replicas(parts[1])}) : parts[0];
    loss = plus(loss, halves.contains(mean->type.dtype()) ? emitter.cast(mean, DType::float32) : mean);
  }
  return {loss};
}

/// Each term has a number of targets of its own, which is known only after the last batch. So each keeps its own sums,
/// and needs its own backward pass.
void StepBuilder::accumulate_terms(const std::vector<Values>& terms) {
  std::vector<Values> of_terms;
  for (const Values& parts : terms) of_terms.push_back(gradients_of({parts[0]}, {ones_like(parts[0])}));
  close_probes();
  std::erase_if(graph->outputs, [](const ir::Output& output) { return output.name == term_part_name; });
  act_as("the optimizer");
  const bool keeps = pass_ == Pass::accumulate;
  for (const Values& gradients : keeps ? of_terms : std::vector<Values>()) check_before_adding(gradients);

  Value* loss = nullptr;
  Values gradients(weights_.size());
  for (size_t k = 0; k < terms.size(); ++k) {
    TrainingVariables::TermSums& sums = variables_.accumulated_terms[k];
    const auto total = [&](Tensor& kept, Value* own) {
      Value* earlier = hold("", kept);
      Value* no_sizes = emitter.constant(Tensor(DType::int64, {0}));
      Value* all = plus(earlier, emitter.emit_role("reshape", {over_replicas(ir::current(own)), no_sizes}));
      if (keeps) graph->set_update(earlier, all);
      return all;
    };
    Value* inverse = emitter.constant(Tensor::filled(DType::float64, {}, 1));
    if (terms[k].size() > 1) inverse = emitter.emit_role("divide", {inverse, total(sums.weight, terms[k][1])});
    loss = plus(loss, times(total(sums.loss, terms[k][0]), inverse));
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (of_terms[k][i] == nullptr) continue;
      gradients[i] = plus(gradients[i], times(add_to(sums.gradients, i, of_terms[k][i], keeps), inverse));
    }
  }
  graph->outputs[0].value = keeps ? over_replicas(ir::current(graph->outputs[0].value)) : loss;
  if (!keeps) reduce_and_update(gradients);
}

}  // namespace tenon
