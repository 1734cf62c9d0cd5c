#include "core/train/step.hpp"

#include <cstring>
#include <unordered_set>

#include "core/compile/differentiate.hpp"
#include "core/compile/rewrite.hpp"
#include "core/replicas/agreement.hpp"
#include "core/replicas/buckets.hpp"
#include "core/session/feeds.hpp"
#include "core/tensor/memory.hpp"
#include "core/train/recompute.hpp"
#include "core/train/step_builder.hpp"
#include "core/train/stops.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

using ir::Value;

namespace {

std::unordered_set<const Value*> updated_variables(const ir::Graph& graph) {
  std::unordered_set<const Value*> variables;
  for (const ir::Update& update : graph.updates) variables.insert(update.variable);
  return variables;
}

}  // namespace

TrainingSetup::TrainingSetup(const Model& source, const SessionOptions& options, const TrainingOptions& training)
    : context(make_context(options)),
      layout{join_for_training(source.ir(), options, training)},
      recipe(training, *context.registry),
      recompute(training.recompute),
      model(source, options, training, context, recipe, layout) {}

StepBuilder::StepBuilder(Pass pass, const Names& fetch, const TrainingSetup& setup, const Tensors& batch,
                         TrainingVariables& variables)
    : Compilation(is_inference(pass) ? setup.model.inference_form() : setup.model.training_form(), setup.context),
      pass_(pass),
      setup_(setup),
      stage_(setup.model.stage()),
      batch_(batch),
      variables_(variables) {
  context.training = !is_inference(pass);
  for (auto& [name, tensor] : variables.initializers) {
    Value* variable = add_variable(name, tensor);
    held_[variable] = &tensor;
    if (setup.model.weights().contains(name)) weights_.push_back(variable);
  }
  find_fetched(fetch);
}

bool StepBuilder::lower_model() {
  if (pass_ == Pass::infer && fetched_.empty()) {
    lower();
  } else if (!is_stage_update()) {
    if (stage_ != nullptr) bind_received();
    for (const auto& [name, probe] : probes_) {
      const Value& given = find_source(name, "");
      if (given.producer == nullptr) bindings[&given] = probe_if_asked(given, emitter.resolve(&given, bindings));
    }
    const auto intercept = [&](const Value& source_value, Value* value) {
      return probe_if_asked(source_value, stop_if_asked(source_value, value));
    };
    for (const ir::Node* node : nodes_for_loss(source, *context.registry, needed_values())) {
      if (stage_ == nullptr || stage_->positions.contains(node->position)) lower(*node, intercept);
    }
  }
  return !take_unexpected_state(variables_.initializers);
}

std::vector<const Value*> StepBuilder::needed_values() const {
  std::vector<const Value*> needed;
  for (const Fetched& one : fetched_) needed.push_back(one.value);
  if (pass_ == Pass::infer) return needed;
  // A stage sends the same values in every pass.
  for (const std::string& name : setup_.recipe.operands(pass_ == Pass::evaluate || stage_ != nullptr)) {
    if (has_source(name)) needed.push_back(&find_source(name, ""));
  }
  for (const Carried& carried : setup_.model.interface().carried) needed.push_back(&find_source(carried.output, ""));
  return needed;
}

Value* StepBuilder::stop_if_asked(const Value& source_value, Value* value) {
  const std::set<std::string>& stopped = setup_.model.stopped();
  if (!context.training || !stopped.contains(source_value.name) || !floats.contains(value->type.dtype())) return value;
  const bool is_scored =
      std::ranges::count(setup_.recipe.operands(false), source_value.name) > 0 || source_value.is_result;
  if (!is_scored && has_only_stopped_readers(source_value, stopped)) return value;
  return emitter.emit_role("stop_gradient", {value});
}

StepProgram StepBuilder::build(Thrift thrift) {
  context.thrift = is_inference(pass_) ? Thrift::idle : thrift;
  follow_priorities(*graph);
  switch (pass_) {
    case Pass::infer: fetched_.empty() ? add_source_outputs() : add_fetched_values(); break;
    case Pass::evaluate: evaluate(); break;
    case Pass::stage_forward: add_sent(); break;
    case Pass::stage_backward: differentiate_stage(); break;
    default: is_stage_update() ? finish_stage() : train();
  }
  if (pass_ == Pass::gradients || pass_ == Pass::dry || !context.training) graph->updates.clear();
  rewrite(emitter);
  if (loss_check_ != nullptr) recompute(emitter, setup_.recompute, loss_check_);
  const std::unordered_set<const Value*> updated = updated_variables(*graph);
  std::erase_if(graph->inputs, [&](const Value* input) {
    return input->uses.empty() && !input->is_result && !updated.contains(input);
  });
  StepProgram made{to_program(true)};
  for (const Value* input : graph->inputs) made.feeds.push_back(held_.contains(input) ? held_.at(input) : nullptr);
  return made;
}

Value* StepBuilder::hold(const std::string& name, Tensor& tensor) {
  Value* input = emitter.input(name, tensor);
  input->is_variable = true;
  held_[input] = &tensor;
  return input;
}

Value* StepBuilder::operand(const std::string& name) {
  if (name.empty()) return nullptr;
  if (has_source(name)) return find(name, "");
  Value*& target = targets_[name];
  const Tensor& array = feed_for(batch_, name);
  if (target == nullptr) target = emitter.input(name, Tensor::of_type(array.dtype(), unknown_dims(array.rank())));
  return target;
}

Values StepBuilder::measure(const Measure& measure) {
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

void StepBuilder::evaluate() {
  if (stage_ != nullptr && !stage_->is_last) return add_sent();
  for (const Measure& measured : setup_.recipe.measures()) {
    for (Value* part : measure(measured)) graph->add_output(to_text(graph->outputs.size()), part);
  }
  add_carried();
}

void StepBuilder::add_carried() {
  for (const Carried& carried : setup_.model.interface().carried) {
    graph->add_output(next_value_name(carried), find(carried.output, ""));
  }
}

Value* StepBuilder::ones_like(const Value* loss) {
  return emitter.constant(Tensor::filled(loss->type.dtype(), Shape::filled(std::max(loss->type.rank(), 0), 1), 1));
}

Values StepBuilder::gradients_of(const Values& ys, const Values& y_gradients, const Values& others) {
  Values xs = weights_;
  const std::unordered_set<const Value*> updated = updated_variables(*graph);
  std::replace_if(
      xs.begin(), xs.end(), [&](const Value* x) { return updated.contains(x); }, nullptr);
  xs.insert(xs.end(), others.begin(), others.end());
  return differentiate(emitter, ys, y_gradients, xs);
}

/// Each replica divides its sum by the weight of the whole batch, so the losses and the gradients only need adding.
void StepBuilder::train() {
  const std::vector<Values> terms = loss_terms();
  Values parts = loss_parts(terms);
  if (has_replicas() && parts.size() > 1) parts[1] = emitter.emit_role("all_reduce", {parts[1]});
  const bool divides = parts.size() > 1 && !keeps_sum(pass_, setup_.recipe);
  graph->add_output("loss", divides ? emitter.emit_role("divide", parts) : parts[0]);
  if (parts.size() > 1 && !divides) graph->add_output(loss_weight_name, parts[1]);
  add_carried();
  add_fetched_values();
  const bool keeps_terms = terms.size() > 1 && keeps_sum(pass_, setup_.recipe);
  for (const Values& term : keeps_terms ? terms : std::vector<Values>()) {
    for (Value* part : term) graph->add_output(term_part_name, part);
  }
  rewrite(emitter, TENON_STAGE_RECOGNIZE);
  Value* loss = graph->outputs[0].value;
  // It comes before every update, so that a failure leaves the variables alone.
  emitter.emit_role("check_finite", {loss});
  loss_check_ = graph->nodes.back();

  Values gradients;
  if (!keeps_terms || std::ranges::any_of(fetched_, &Fetched::is_gradient))
    gradients = gradients_of({loss}, {ones_like(loss)}, probe_offsets());
  add_fetched_gradients(gradients, parts.size() > 1 && !divides ? parts[1] : nullptr);
  if (keeps_terms) return accumulate_terms(terms);
  close_probes();
  gradients.resize(weights_.size());
  if (pass_ == Pass::gradients) return add_gradients(gradients);
  if (pass_ != Pass::dry) {
    require(std::ranges::any_of(gradients, std::identity()), "there is nothing to train: no weight affects the loss");
    apply(gradients);
  }
  if (has_replicas()) graph->outputs[0].value = emitter.emit_role("all_reduce", {loss});
}

void StepBuilder::add_gradients(Values gradients) {
  act_as("the gradients");
  if (has_replicas()) gradients = sum_in_buckets(emitter, setup_.layout, weights_, gradients, false);
  graph->outputs.clear();
  for (size_t i = 0; i < weights_.size(); ++i) {
    graph->add_output(weights_[i]->name, gradients[i] != nullptr ? gradients[i] : zeros_like(emitter, weights_[i]));
  }
}

void set_to_zero(const Tensors& sums) {
  for (const auto& [name, sum] : sums) {
    if (sum.device() == nullptr) {
      std::memset(sum.raw(), 0, sum.bytes());
    } else {
      sum.copy_from(Tensor::filled(sum.dtype(), sum.shape(), 0));
    }
  }
}

double scalar_of(const Tensor& tensor) {
  require(tensor.count() == 1, "expected one number, but found ", tensor);
  return tensor.to_vector<double>()[0];
}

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
  return source.ancestors_in_order(roots);
}

const StepProgram& StepPrograms::get(Pass pass, const Names& fetch, const TrainingSetup& setup, const Tensors& batch,
                                     TrainingVariables& variables) {
  Signature signature = {{static_cast<int>(pass)}, fetch};
  const Names read = setup.recipe.operands(pass == Pass::evaluate);
  for (const ValueInfo& input : setup.model.interface().batch) {
    if (pass == Pass::infer || input.type.dtype() != DType::undefined || std::ranges::count(read, input.name) == 0)
      continue;
    const Tensor& target = feed_for(batch, input.name);
    signature.first.insert(signature.first.end(), {static_cast<int>(target.dtype()), target.rank()});
  }
  if (const auto found = by_signature_.find(signature); found != by_signature_.end()) return found->second;
  const MappingScope outside = outside_of(setup.context.limit);
  while (!by_signature_.contains(signature)) {
    StepBuilder builder(pass, fetch, setup, batch, variables);
    if (builder.lower_model()) {
      by_signature_.emplace(signature, builder.build(thrift_));
    } else {
      clear();  // earlier programs took the new variables for constants
    }
  }
  release_spare_memory();
  return by_signature_.at(signature);
}

bool StepPrograms::become_thriftier() {
  if (thrift_ == Thrift::idle) return false;
  thrift_ = static_cast<Thrift>(static_cast<int>(thrift_) + 1);
  clear();
  return true;
}

Tensors StepProgram::run(const Tensors& batch, uint64_t key) const {
  std::vector<const Tensor*> given(feeds.size());
  for (size_t i = 0; i < given.size(); ++i) {
    const Value& input = *program->graph().inputs[i];
    // A variable moves to where the program wants it, and stays there.
    if (feeds[i] != nullptr && feeds[i]->device() != input.type.device()) *feeds[i] = feeds[i]->on(input.type.device());
    given[i] = feeds[i] != nullptr ? feeds[i] : &feed_for(batch, input.name, input.type);
  }
  std::vector<Tensor> results = program->run(given, key);
  Tensors named;
  for (size_t i = 0; i < results.size(); ++i) named[program->graph().outputs[i].name] = std::move(results[i]);
  return named;
}

}  // namespace tenon
