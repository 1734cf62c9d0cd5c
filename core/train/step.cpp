#include "core/train/step.hpp"

#include "core/compile/differentiate.hpp"
#include "core/compile/rewrite.hpp"
#include "core/session/feeds.hpp"
#include "core/support/text.hpp"
#include "core/train/recompute.hpp"

namespace tenon {
namespace {

using ir::Value;

class StepBuilder : Compilation {
 public:
  StepBuilder(Pass pass, const StepSource& step, const Tensors& batch, TrainingVariables& variables)
      : Compilation(step.graph, step.context), pass_(pass), step_(step), batch_(batch), variables_(variables) {
    context.training = pass != Pass::evaluate && pass != Pass::infer;
    for (auto& [name, tensor] : variables.initializers) held_[by_weight_[name] = add_variable(name, tensor)] = &tensor;
  }

  /// False if ops update initializers that were taken for constants; those are variables for the next attempt.
  bool lower_model() {
    if (pass_ == Pass::infer) {
      lower();
    } else {
      std::vector<const ir::Value*> needed;
      for (const std::string& name : step_.recipe.loss.operands) {
        if (has_source(name)) needed.push_back(&find_source(name, ""));
      }
      for (const ir::Node* node : nodes_for_loss(source, *context.registry, needed)) emitter.lower(*node, bindings);
    }
    const size_t known = variables_.initializers.size();
    for (const Value* initializer : source.initializers) {
      if (context.unexpected_state.contains(initializer->name))
        variables_.initializers[initializer->name] = initializer->type.clone();
    }
    return variables_.initializers.size() == known;
  }

  StepProgram build() {
    if (pass_ == Pass::infer) {
      for (const ir::Output& output : source.outputs)
        graph->add_output(output.name, emitter.resolve(output.value, bindings));
    } else if (pass_ == Pass::evaluate) {
      for (Value* part : measure(step_.recipe.loss)) graph->add_output("", part);
      for (const Measure& metric : step_.recipe.metrics) {
        for (Value* part : measure(metric)) graph->add_output("", part);
      }
    } else {
      train();
    }
    if (pass_ == Pass::gradients || !context.training) graph->updates.clear();
    rewrite(emitter);
    if (context.training) recompute(emitter, step_.recompute, loss_check_);
    std::erase_if(graph->inputs, [&](const Value* input) {
      const auto updates_it = [&](const ir::Update& update) { return update.variable == input; };
      return input->uses.empty() && !input->is_result &&
             std::none_of(graph->updates.begin(), graph->updates.end(), updates_it);
    });
    StepProgram made{to_program(true)};
    for (const Value* input : graph->inputs) made.feeds.push_back(held_.contains(input) ? held_.at(input) : nullptr);
    return made;
  }

 private:
  /// An input of the graph that the session feeds.
  Value* hold(const std::string& name, Tensor& tensor) {
    Value* input = emitter.input(name, tensor);
    input->is_variable = true;
    held_[input] = &tensor;
    return input;
  }

  Value* operand(const std::string& name) {
    if (name.empty()) return nullptr;
    if (has_source(name)) return find(name, "");
    Value*& target = targets_[name];
    const Tensor& array = feed_for(batch_, name);
    if (target == nullptr) target = emitter.input(name, Tensor::of_type(array.dtype(), unknown_dims(array.rank())));
    return target;
  }

  /// The sum and the weight.
  Values measure(const Measure& measure) {
    Values operands;
    for (const std::string& name : measure.operands) operands.push_back(operand(name));
    const auto place = [&] { return text("the ", measure.name, " of '", join(measure.operands, "' and '"), "'"); };
    act_as(place());
    if (measure.op != nullptr)
      return within(place, [&] { return emitter.emit(*measure.op, operands, measure.attributes, 2); });
    const Tensor& type = operands[0]->type;
    require(floats.contains(type.dtype()) && (!type.has_shape() || type.count() == 1), place(), " is ", type,
            ", but must be one float");
    return {operands[0], emitter.constant(Tensor::filled(type.dtype(), {}, 1))};
  }

  void train() {
    const Values parts = measure(step_.recipe.loss);
    const bool is_undivided =
        step_.recipe.loss.op == nullptr || (parts[1]->is_constant() && parts[1]->type.to_vector<double>()[0] == 0);
    graph->add_output("loss", is_undivided ? parts[0] : emitter.emit_role("divide", parts));
    rewrite(emitter, TENON_STAGE_RECOGNIZE);
    Value* loss = graph->outputs[0].value;
    // It comes before every update, so that a failure leaves the variables alone.
    emitter.emit_role("check_finite", {loss});
    loss_check_ = graph->nodes.back();

    std::vector<std::string> names;
    Values weights;
    for (const auto& [name, group] : step_.weights) {
      const auto updates_it = [&, &weight = by_weight_[name]](const ir::Update& update) {
        return update.variable == weight;
      };
      names.push_back(name);
      weights.push_back(std::any_of(graph->updates.begin(), graph->updates.end(), updates_it) ? nullptr
                                                                                              : by_weight_[name]);
    }
    const Shape ones = Shape::filled(std::max(loss->type.rank(), 0), 1);
    Values gradients =
        differentiate(emitter, {loss}, {emitter.constant(Tensor::filled(loss->type.dtype(), ones, 1))}, weights);
    act_as("the optimizer");
    if (pass_ == Pass::gradients) {
      graph->outputs.clear();
      for (size_t i = 0; i < names.size(); ++i) {
        graph->add_output(names[i], gradients[i] != nullptr ? gradients[i] : zeros_like(emitter, by_weight_[names[i]]));
      }
      return;
    }
    require(std::any_of(gradients.begin(), gradients.end(), std::identity()),
            "there is nothing to train: no weight affects the loss");
    if (pass_ != Pass::update) accumulate(names, gradients);
    if (pass_ != Pass::accumulate) update(names, gradients);
  }

  void accumulate(const std::vector<std::string>& names, Values& gradients) {
    for (size_t i = 0; i < names.size(); ++i) {
      if (gradients[i] == nullptr) continue;
      const Tensor& weight = variables_.initializers.at(names[i]);
      Tensor& sum = variables_.accumulated[names[i]];
      if (sum.raw() == nullptr) sum = Tensor::filled(weight.dtype(), weight.shape(), 0);
      Value* earlier = hold("", sum);
      gradients[i] = emitter.emit_role("add", {earlier, gradients[i]});
      if (pass_ == Pass::accumulate) graph->set_update(earlier, gradients[i]);
    }
  }

  void update(const std::vector<std::string>& names, const Values& gradients) {
    const Recipe& recipe = step_.recipe;
    require(recipe.optimizer != nullptr, "train.optimizer is missing");
    Value* scale = hold("", variables_.scale);
    if (recipe.clip_norm) {
      Values operands = {scale};
      std::copy_if(gradients.begin(), gradients.end(), std::back_inserter(operands), std::identity());
      scale = emitter.emit_role("clip_scale", operands, {{"limit", TENON_ATTRIBUTE_FLOAT, {}, {*recipe.clip_norm}}});
    }
    Value* step = hold("", variables_.step);
    Values rates;
    for (Tensor& rate : variables_.rates) rates.push_back(hold("", rate));
    for (size_t i = 0; i < names.size(); ++i) {
      if (gradients[i] == nullptr) continue;
      const std::string& name = names[i];
      context.make_variable = [&](const char* slot, const Tensor& type, double fill) {
        return optimizer_state(name + "/" + slot, type, fill);
      };
      act_as("the update of '" + name + "'");
      const size_t group = step_.weights.at(name);
      const Values operands = {by_weight_[name], gradients[i], rates[group], step, scale};
      const auto emit = [&] {
        return emitter.emit(*recipe.optimizer, operands, recipe.groups[group].attributes, 1)[0];
      };
      graph->set_update(by_weight_[name], within([] { return "the optimizer"; }, emit));
    }
    context.make_variable = nullptr;
  }

  Value* optimizer_state(const std::string& name, const Tensor& type, double fill) {
    if (!variables_.optimizer.contains(name)) {
      require(!variables_.restored, "the saved state has no '", name,
              "': it is of another optimizer, or other weights");
      variables_.optimizer[name] = Tensor::filled(type.dtype(), type.shape(), fill);
    }
    Tensor& state = variables_.optimizer[name];
    require(is_compatible(state, type), "the saved '", name, "' is ", state, ", but ", type, " is expected");
    return hold(name, state);
  }

  Pass pass_;
  const StepSource& step_;
  const Tensors& batch_;
  TrainingVariables& variables_;
  std::unordered_map<const Value*, Tensor*> held_;
  std::map<std::string, Value*> by_weight_;
  std::map<std::string, Value*> targets_;
  const ir::Node* loss_check_ = nullptr;
};

}  // namespace

std::vector<ir::Node*> nodes_for_loss(const ir::Graph& source, const Registry& registry,
                                      std::vector<const Value*> values) {
  std::vector<ir::Node*> roots;
  for (const Value* value : values) roots.push_back(value->producer);
  for (ir::Node* node : source.nodes) {
    bool has_effect = false;
    const auto look = [&](const ir::Node& inner) {
      has_effect = has_effect || registry.find(inner.domain, inner.op_type, inner.opset)->has(TENON_OP_SIDE_EFFECT);
    };
    look(*node);
    for (const ir::Attribute& attribute : node->attributes) {
      if (attribute.body.graph) attribute.body.graph->visit(look);
    }
    if (has_effect) roots.push_back(node);
  }
  return ir::ancestors_in_order(std::move(roots));
}

StepProgram compile_step(Pass pass, const StepSource& source, const Tensors& batch, TrainingVariables& variables) {
  while (true) {
    StepBuilder builder(pass, source, batch, variables);
    if (builder.lower_model()) return builder.build();
  }
}

std::vector<Tensor> StepProgram::run(const Tensors& batch, uint64_t key) const {
  std::vector<const Tensor*> given(feeds.size());
  for (size_t i = 0; i < given.size(); ++i) {
    const Value& input = *program->graph().inputs[i];
    // A variable moves to where the program wants it, and stays there.
    if (feeds[i] != nullptr && feeds[i]->device() != input.type.device()) *feeds[i] = feeds[i]->on(input.type.device());
    given[i] = feeds[i] != nullptr ? feeds[i] : &feed_for(batch, input.name);
  }
  return program->run(given, key);
}

}  // namespace tenon
