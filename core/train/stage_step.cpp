// The graphs of a pipeline's stage. Values and their gradients enter and leave them by name.
#include "core/compile/differentiate.hpp"
#include "core/compile/rewrite.hpp"
#include "core/train/step_builder.hpp"

namespace tenon {

using ir::Value;

void StepBuilder::bind_received() {
  for (const Crossing& value : stage_->received) {
    bindings[&find_source(value.name, "the value")] = emitter.input(value.name, value.type);
  }
}

void StepBuilder::add_sent() {
  for (const Crossing& value : stage_->sent) graph->add_output(value.name, find(value.name, "the value"));
}

void StepBuilder::differentiate_stage() {
  const Stage& stage = *stage_;
  if (stage.is_last) {
    const Values parts = loss_parts(loss_terms());
    graph->add_output(loss_sum_name, parts[0]);
    if (parts.size() > 1) graph->add_output(loss_weight_name, parts[1]);
  } else {
    // The forward pass has already updated the running statistics.
    graph->updates.clear();
    add_sent();
  }
  rewrite(emitter, TENON_STAGE_RECOGNIZE);

  Values ys;
  Values y_gradients;
  if (stage.is_last) {
    ys = {graph->outputs[0].value};
    y_gradients = {ones_like(ys[0])};
  }
  for (size_t i = 0; i < stage.sent.size(); ++i) {
    if (!stage.sent[i].has_gradient) continue;
    ys.push_back(graph->outputs[i].value);
    y_gradients.push_back(emitter.input(stage.sent[i].gradient_name(), ys.back()->type));
  }
  if (!stage.is_last) graph->outputs.clear();

  std::vector<Crossing> received = stage.received;
  std::erase_if(received, [](const Crossing& value) { return !value.has_gradient; });
  Values xs;
  for (const Crossing& value : received) xs.push_back(find(value.name, "the value"));
  const Values gradients = gradients_of(ys, y_gradients, xs);
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (gradients[i] != nullptr) add_to(variables_.partial, i, gradients[i], true);
  }
  for (size_t i = 0; i < xs.size(); ++i) {
    Value* gradient = gradients[weights_.size() + i];
    graph->add_output(received[i].gradient_name(), gradient != nullptr ? gradient : zeros_like(emitter, xs[i]));
  }
}

/// The micro-batches' gradients are those of the loss's sum, since its weight is known only after the last of them.
void StepBuilder::finish_stage() {
  Value* loss = hold("", variables_.loss);
  graph->add_output("loss", loss);
  emitter.emit_role("check_finite", {loss});
  Value* weight = hold("", variables_.loss_weight);
  Values gradients(weights_.size());
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto sum = variables_.partial.find(weights_[i]->name);
    if (sum == variables_.partial.end()) continue;
    gradients[i] = emitter.emit_role("divide", {hold("", sum->second), emitter.cast(weight, sum->second.dtype())});
  }
  apply(gradients);
}

}  // namespace tenon
