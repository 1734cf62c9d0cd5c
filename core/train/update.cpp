// The end of a step's graph: gradients are accumulated, summed over the replicas, clipped and applied.
#include <utility>

#include "core/replicas/buckets.hpp"
#include "core/train/step_builder.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

using ir::Value;

Value* StepBuilder::add_to(Tensors& sums, size_t i, Value* gradient, bool keeps) {
  const Tensor& weight = *held_.at(weights_[i]);
  Tensor& sum = sums[weights_[i]->name];
  if (sum.raw() == nullptr) sum = Tensor::filled(weight.dtype(), weight.shape(), 0);
  Value* earlier = hold("", sum);
  // A sum that is kept waits for the check of the loss. Any other is made at once, so that its bucket can start.
  const ir::Node* producer = ir::current(gradient)->producer;
  const int64_t outer = std::exchange(emitter.agent.position, keeps || producer == nullptr ? 0 : producer->position);
  Value* total = emitter.emit_role("add", {earlier, gradient});
  emitter.agent.position = outer;
  if (keeps) graph->set_update(earlier, total);
  return total;
}

void StepBuilder::apply(Values gradients) {
  act_as("the optimizer");
  if (pass_ == Pass::accumulate) check_before_adding(gradients);
  for (size_t i = 0; i < gradients.size() && pass_ != Pass::update; ++i) {
    if (gradients[i] != nullptr)
      gradients[i] = add_to(variables_.accumulated, i, gradients[i], pass_ == Pass::accumulate);
  }
  if (pass_ != Pass::accumulate) reduce_and_update(std::move(gradients));
}

void StepBuilder::reduce_and_update(Values gradients) {
  if (has_replicas())
    gradients = sum_in_buckets(emitter, setup_.layout, weights_, gradients, setup_.layout.shards_optimizer);
  update(gradients);
}

void StepBuilder::check_before_adding(const Values& gradients) {
  Values operands = {emitter.constant(Tensor::filled(DType::float64, {}, 1))};
  std::ranges::copy_if(gradients, std::back_inserter(operands), std::identity());
  if (operands.size() > 1) emitter.emit_role("check_gradients", operands);
}

Value* StepBuilder::checked_scale(const Values& gradients) {
  Value* scale = hold("", variables_.scale);
  if (const auto weight = std::ranges::find(graph->outputs, loss_weight_name, &ir::Output::name);
      weight != graph->outputs.end()) {
    Value* own = emitter.cast(ir::current(weight->value), DType::float64);
    scale = emitter.emit_role("divide", {scale, emitter.emit_role("add", {hold("", variables_.earlier_weight), own})});
  }
  const Layout& layout = setup_.layout;
  Values parts;
  Ints copies;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i] == nullptr) continue;
    parts.push_back(gradients[i]);
    copies.push_back(layout.is_sharded(weights_[i]->name) ? 1 : layout.grouping(weights_[i]->name).size);
  }
  // Unless each replica has all the gradients, their joint norm stands in for them.
  if (has_replicas() && (layout.is_split() || layout.shards_optimizer)) {
    parts = {emitter.emit_role("joint_norm", parts, {{"copies", TENON_ATTRIBUTE_INTS, copies}})};
  }
  if (parts.empty()) return scale;
  parts.insert(parts.begin(), scale);
  if (!setup_.recipe.clip_norm) return emitter.emit_role("check_gradients", parts);
  return emitter.emit_role("clip_scale", parts, {{"limit", TENON_ATTRIBUTE_FLOAT, {}, {*setup_.recipe.clip_norm}}});
}

void StepBuilder::update(const Values& gradients) {
  const Recipe& recipe = setup_.recipe;
  require(recipe.optimizer != nullptr, "train.optimizer is missing");
  Value* scale = checked_scale(gradients);
  Value* step = hold("", variables_.step);
  Values rates;
  for (Tensor& rate : variables_.rates) rates.push_back(hold("", rate));
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (gradients[i] == nullptr) continue;
    const std::string& name = weights_[i]->name;
    context.make_variable = [&](const char* slot, const Tensor& type, double fill) {
      return optimizer_state(name + "/" + slot, type, fill);
    };
    act_as("the update of '" + name + "'");
    const size_t group = setup_.model.weights().at(name);
    const auto emit = [&] {
      return updated(weights_[i], {gradients[i], rates[group], step, scale}, recipe.groups[group].attributes);
    };
    graph->set_update(weights_[i], within([] { return "the optimizer"; }, emit));
  }
  context.make_variable = nullptr;
}

/// `operands` are the optimizer's inputs after the weight.
Value* StepBuilder::updated(Value* weight, Values operands, std::vector<ir::Attribute> attributes) {
  const Layout& layout = setup_.layout;
  const bool is_sharded = layout.is_sharded(weight->name);
  const ir::Attribute group = layout.grouping(weight->name).attribute(layout.replicas.count());
  if (is_sharded) attributes.push_back(group);
  operands.insert(operands.begin(), is_sharded ? emitter.emit_role("own_shard", {weight}, {group}) : weight);
  Value* result = emitter.emit(*setup_.recipe.optimizer, std::move(operands), std::move(attributes), 1)[0];
  return is_sharded ? emitter.emit_role("join_shards", {result, weight}, {group}) : result;
}

Value* StepBuilder::optimizer_state(const std::string& name, const Tensor& type, double fill) {
  if (!variables_.optimizer.contains(name)) {
    require(!variables_.restored, "the saved state has no '", name, "': it is of another optimizer, or other weights");
    variables_.optimizer[name] = Tensor::filled(type.dtype(), type.shape(), fill);
  }
  Tensor& state = variables_.optimizer[name];
  require(is_compatible(state, type), "the saved '", name, "' is ", state, ", but ", type, " is expected");
  return hold(name, state);
}

}  // namespace tenon
