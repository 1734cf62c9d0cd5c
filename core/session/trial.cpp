#include "tenon/trial.hpp"

#include <utility>

#include "core/compile/differentiate.hpp"
#include "core/compile/region.hpp"
#include "core/session/compilation.hpp"
#include "core/tensor/device.hpp"

namespace tenon {
namespace {

Trial::Rule describe_rule(const OpEntry& op, const Callback<TenonRule>& rule) {
  using Kind = Trial::Rule::Kind;
  for (const RewriteEntry& rewrite : rule.pack->rewrites) {
    if (&rule == &rewrite.rule) return {Kind::rewrite, &op, rule.pack->name, rewrite.name};
  }
  return {&rule == &op.rules[TENON_RULE_GRADIENT] ? Kind::gradient : Kind::expansion, &op, rule.pack->name};
}

Trial::Node describe_instruction(const Program::Instruction& instruction) {
  const ir::Node& node = *instruction.node;
  const KernelEntry& kernel = *instruction.runtime->kernel;
  Trial::Node described{.op = node.op,
                        .kernel = {kernel.device, kernel.types, kernel.pack->name},
                        .traits = node.traits,
                        .only_checks = node.only_checks,
                        .input_count = node.input_count,
                        .inputs = instruction.inputs,
                        .outputs = instruction.outputs,
                        .optional_outputs = {instruction.optional_outputs.begin(), instruction.optional_outputs.end()}};
  for (size_t i = 0; i < node.inputs.size(); ++i) described.is_read.push_back(node.reads(i));
  if (const Region* region = region_of(node)) described.claimed_nodes = region->graph->nodes.size();
  return described;
}

Values emit_gradients(Emitter& emitter, const Values& ys, const TrialOptions& options) {
  Values xs;
  for (const size_t feed : options.wrt) xs.push_back(emitter.graph().inputs.at(feed));
  Values y_gradients(ys.size());
  for (size_t k = 0; k < ys.size(); ++k) {
    const Tensor& seed = options.seeds.at(k);
    if (seed.raw() != nullptr) y_gradients[k] = emitter.input("", ys[k]->type.rank() >= 0 ? ys[k]->type : seed);
  }
  Values gradients = differentiate(emitter, ys, y_gradients, xs);
  for (size_t i = 0; i < xs.size(); ++i) {
    if (gradients[i] == nullptr) gradients[i] = zeros_like(emitter, xs[i]);
  }
  return gradients;
}

}  // namespace

Model model_of_op(const Schema& op, const std::vector<ValueInfo>& inputs, size_t output_count,
                  const std::optional<Model>& attributes) {
  const auto model = std::make_shared<ir::Model>(ir::Model{.graph = std::make_shared<ir::Graph>()});
  model->opsets[op.domain] = op.since;
  ir::Graph& graph = *model->graph;
  ir::Node node{.domain = op.domain, .op_type = op.op_type, .opset = op.since, .input_count = inputs.size()};
  node.origin = std::make_shared<ir::Origin>(ir::Origin{"the node", op.name()});
  if (attributes) node.attributes = attributes->ir().graph->nodes.at(0)->attributes;
  for (const ValueInfo& input : inputs) {
    ir::Value* value = input.name.empty() ? nullptr : graph.add_value(input.name, input.type);
    node.inputs.push_back(value);
    if (value != nullptr) (value->is_constant() ? graph.initializers : graph.inputs).push_back(value);
  }
  for (size_t i = 0; i < output_count; ++i) {
    ir::Value* output = graph.add_value(text("output ", i), {});
    node.outputs.push_back(output);
    if (op.outputs.empty() || !op.output(i).has(TENON_PARAM_OPAQUE)) graph.add_output(output->name, output);
  }
  graph.add_node(std::move(node));
  return Model(model);
}

Model chained(const Model& first, const Model& second, bool keeps_link) {
  const auto model = std::make_shared<ir::Model>(first.ir());
  model->graph = ir::clone(*model->graph);
  model->opsets.insert(second.ir().opsets.begin(), second.ir().opsets.end());
  ir::Graph& graph = *model->graph;
  const std::vector<ir::Output> earlier = std::exchange(graph.outputs, {});
  const std::string prefix = text("node ", graph.nodes.size(), ": ");
  ir::Node node = *second.ir().graph->nodes.at(0);
  node.position = 0;  // the last
  node.inputs.at(0) = earlier.at(0).value;
  for (ir::Value*& input : std::span(node.inputs).subspan(1)) {
    if (input == nullptr) continue;
    input = graph.add_value(prefix + input->name, input->type);
    (input->is_constant() ? graph.initializers : graph.inputs).push_back(input);
  }
  for (ir::Value*& output : node.outputs) {
    const bool is_result = output->is_result;
    output = graph.add_value(prefix + output->name, {});
    if (is_result) graph.add_output(output->name, output);
  }
  graph.add_node(std::move(node));
  graph.outputs.insert(graph.outputs.end(), earlier.begin() + (keeps_link ? 0 : 1), earlier.end());
  return Model(model);
}

Workbench::Workbench(const SessionOptions& options, const std::string& without_pack) {
  Context context = make_context(options);
  std::vector<const LoadedPack*> packs = context.registry->packs();
  if (const auto left_out = std::ranges::find(packs, without_pack, &LoadedPack::name);
      !without_pack.empty() && left_out != packs.end()) {
    packs.erase(left_out);
    context.registry = std::make_shared<Registry>(packs, PackChoices());
  }
  context_ = std::make_shared<Context>(std::move(context));
}

const std::string& Workbench::device() const { return context_->device; }

std::optional<std::string> Workbench::device_of_regions(const std::string& pack) const {
  for (const LoadedPack* used : context_->registry->used()) {
    if (used->name == pack && used->region_compiler) return used->region_compiler->device;
  }
  return std::nullopt;
}

Trial Workbench::compile(const Model& model, const TrialOptions& options) const {
  const std::shared_ptr<ir::Graph> source = ir::clone(*model.ir().graph);
  std::erase_if(source->inputs, std::mem_fn(&ir::Value::is_constant));
  for (size_t i = 0; i < options.inputs.size(); ++i) {
    if (options.inputs[i].dtype() != DType::undefined) source->inputs.at(i)->type = options.inputs[i];
  }

  Trial trial;
  Context context = *context_;
  context.optimize = options.optimize;
  context.observer = [&](const ir::Node& node, const auto& rule) {
    trial.rules.push_back(describe_rule(*node.op, rule));
  };
  Compilation compilation(*source, std::move(context));
  Emitter& emitter = compilation.emitter;
  compilation.context.make_variable = [&](const char* name, const Tensor& type, double fill) {
    require(type.has_shape() || options.state_shape.has_value(), "its state has no fixed shape");
    const Shape& shape = type.has_shape() ? type.shape() : options.state_shape.value();
    return emitter.constant(Tensor::filled(type.dtype(), shape, fill), name);
  };
  compilation.lower();

  Values results;
  for (const ir::Output& output : source->outputs)
    results.push_back(emitter.resolve(output.value, compilation.bindings));
  if (!options.wrt.empty()) results = emit_gradients(emitter, results, options);
  for (ir::Value* result : results) compilation.graph->add_output("", ir::current(result));
  if (const Schema* op = options.expand) {
    const OpEntry* expanded = context_->registry->find(op->domain, op->op_type, op->since);
    for (ir::Node* node : std::vector(compilation.graph->nodes)) {
      if (node->op == expanded) emitter.expand_in_place(*node);
    }
  }

  trial.program_ = compilation.finish();
  for (const ir::Value* value : trial.program_->values) trial.values.push_back(value->type);
  for (const auto& instruction : trial.program_->instructions) trial.nodes.push_back(describe_instruction(instruction));
  trial.outputs = trial.program_->outputs;
  return trial;
}

std::vector<Tensor> Trial::run(const std::vector<Tensor>& feeds) const {
  require(feeds.size() == program_->feed_count, "the trial has ", program_->feed_count, " feeds, not ", feeds.size());
  std::vector<const Tensor*> given;
  for (const Tensor& feed : feeds) given.push_back(&feed);
  return program_->run(given, 0);
}

Trial::Results Trial::run_node(size_t node, const std::vector<Tensor>& inputs, const Allocator& allocator,
                               const std::vector<int>& unread) const {
  const Program::Instruction& instruction = program_->instructions.at(node);
  const ir::Node& lowered = *instruction.node;
  Results results{std::vector<Tensor>(lowered.outputs.size())};
  std::vector<const Tensor*> operands(lowered.inputs.size());
  std::vector<Tensor*> made(lowered.outputs.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (lowered.inputs[i] != nullptr) operands[i] = &inputs.at(i);
  }
  for (size_t i = 0; i < made.size(); ++i) {
    if (lowered.outputs[i] == nullptr) continue;
    results.outputs[i] = without_shape(lowered.outputs[i]->type);
    made[i] = &results.outputs[i];
  }
  const uint64_t key = 0;
  Call call(lowered, operands, made);
  call.runtime = instruction.runtime;
  call.run_key = &key;
  call.infer();
  for (const int i : unread) {
    results.outputs.at(i) = {};
    call.set_output(i, made[i] = nullptr);
  }
  // No kernel is needed if the shape rule gave the values.
  const auto is_known = [](const Tensor* output) { return output == nullptr || output->has_value(); };
  if (lowered.only_checks || (!made.empty() && std::ranges::all_of(made, is_known))) return results;

  if (allocator) {
    for (int i = 0; i < call.output_count; ++i) {
      call.fixed[i] = results.outputs[i].has_shape() && results.outputs[i].dtype() != DType::string;
    }
    if (!call.outputs_are_empty()) call.prepare();
    call.allocator = allocator;
    for (int i = 0; i < call.output_count; ++i) {
      if (call.fixed[i]) results.outputs[i] = allocator(i, results.outputs[i]);
    }
  }
  try {
    call.run_alone();
    if (Device* device = instruction.runtime->device) device->synchronize();
  } catch (const Error& error) {
    if (call.contradicted) throw Contradiction(error.what());
    throw;
  }
  for (const Alias& alias : call.overwrites) results.in_place.emplace_back(alias.output, alias.input);
  return results;
}

}  // namespace tenon
