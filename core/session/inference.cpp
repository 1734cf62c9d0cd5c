#include "core/session/inference.hpp"

#include "core/compile/rewrite.hpp"
#include "core/replicas/groups.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/interruption.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

/// Lowers an optimized graph again, which shares its packed weights, with an append in place of each join.
std::shared_ptr<Program> compile_appending(const ir::Graph& lowered, Context context,
                                           const std::vector<const ir::Node*>& joins) {
  const auto graph = std::make_shared<ir::Graph>();
  Emitter emitter(context, graph);
  Bindings bindings;
  for (const ir::Value* input : lowered.inputs) bindings[input] = emitter.input(input->name, input->type);
  Values buffers;
  for (const ir::Node* join : joins) {
    const Tensor& type = join->inputs[0]->type;
    buffers.push_back(emitter.input(join->inputs[0]->name, Tensor::of_type(type.dtype(), unknown_dims(type.rank()))));
    buffers.back()->is_donated = true;
  }
  std::unordered_map<const ir::Value*, Values> appended;  // the buffer and the length, by the join's output
  for (const ir::Node* node : lowered.nodes) {
    const auto join = std::ranges::find(joins, node);
    if (join == joins.end()) {
      emitter.lower(*node, bindings);
      continue;
    }
    emitter.agent = {node->origin};
    const Values operands = {buffers[join - joins.begin()], emitter.resolve(node->inputs[0], bindings),
                             emitter.resolve(node->inputs[1], bindings)};
    const Values results =
        emitter.emit(context.registry->required_role("append"), operands, {*node->attribute("axis")}, 3);
    bindings[node->outputs[0]] = emitter.emit_role("leading_part", {results[0], results[2]});
    appended[node->outputs[0]] = results;
  }
  for (const ir::Output& output : lowered.outputs) {
    const bool is_cache = appended.contains(output.value);
    graph->add_output(output.name, is_cache ? appended[output.value][0] : emitter.resolve(output.value, bindings));
  }
  for (const ir::Node* join : joins) graph->add_output("", appended[join->outputs[0]][1]);
  rewrite(emitter);
  if (context.limit) divide_into_phases(*graph, context.thrift);
  return std::make_shared<Program>(graph, context.registry, nullptr, context.limit);
}

}  // namespace

Inference::Inference(const Model& model, const SessionOptions& options, std::vector<std::string> fetch)
    : inputs(declared_inputs(*model.ir().graph)),
      overridable(declared_inputs(*model.ir().graph, true)),
      model_(model),
      context_(make_context(options)),
      threads_(threads_for(options.threads)),
      seed_(options.seed),
      fetch_(std::move(fetch)),
      default_pairs_(options.state),
      check_symbols_(inputs) {
  program_ = compile({});
  for (const ir::Output& output : program_->graph().outputs) {
    outputs.push_back(describe_value(*model.ir().graph, output.name, output.value->type));
  }
  carried(default_pairs_);  // refuses a mistake at once
  // The program has the weights in the form that it needs.
  if (overridable.empty()) model_.reset();
  release_spare_memory();
}

/// Its feeds are the inputs, and then by name the updated initializers and those in `fed`.
std::shared_ptr<Program> Inference::compile(std::set<std::string> fed) {
  const ThreadScope scope(threads_);
  const MappingScope outside = outside_limit();
  const ir::Graph& source = *model_->ir().graph;
  for (const auto& [name, tensor] : updated_) fed.insert(name);
  Compilation compilation(source, context_, fed);
  compilation.lower();
  if (compilation.take_unexpected_state(updated_)) return compile(fed);
  compilation.add_source_outputs();
  for (const std::string& name : fetch_)
    compilation.graph->add_output(name, compilation.find(name, "the fetched value"));
  return compilation.finish();
}

const Program& Inference::variant_for(const Tensors& overrides) {
  if (overrides.empty()) return *program_;
  std::set<std::string> names;
  for (const auto& [name, tensor] : overrides) names.insert(name);
  std::shared_ptr<Program>& variant = variants_[names];
  if (!variant) variant = compile(names);
  return *variant;
}

std::vector<Tensor> Inference::run(std::vector<const Tensor*> feeds, const Tensors& overrides) {
  if (updated_.empty() && overrides.empty()) return run(*program_, feeds);
  std::unique_lock lock(mutex_);
  const Program& program = variant_for(overrides);
  for (const ir::Value* variable : std::span(program.graph().inputs).subspan(inputs.size())) {
    const auto fed = overrides.find(variable->name);
    const auto kept = updated_.find(variable->name);
    if (fed != overrides.end() && kept != updated_.end()) {
      require(is_compatible(fed->second, kept->second), "the input '", variable->name, "' is ", fed->second, ", but ",
              kept->second, " is expected");
      kept->second = fed->second.clone();
    }
    feeds.push_back(kept != updated_.end() ? &kept->second : &fed->second);
  }
  std::optional<Interruption> shield;  // a run that updates initializers is not stopped half way
  if (updated_.empty()) {
    lock.unlock();
  } else {
    shield.emplace(nullptr);
  }
  return run(program, feeds);
}

std::vector<Tensor> Inference::run(const Program& program, std::span<const Tensor* const> feeds) {
  check_symbols_(feeds);
  const ThreadScope scope(threads_);
  return program.run(feeds, mix(seed_, runs_.fetch_add(1, std::memory_order_relaxed)));
}

std::vector<Carried> Inference::carried(const Setting& pairs) const {
  return find_carried(pairs ? pairs : default_pairs_, inputs, outputs, program_->graph(), *context_.registry);
}

std::shared_ptr<const Program> Inference::appending(const std::vector<Carried>& carried) {
  std::vector<const ir::Node*> joins;
  for (const Carried& one : carried) {
    if (one.join != nullptr) joins.push_back(one.join);
  }
  const std::lock_guard lock(mutex_);
  if (joins.empty() || context_.stream || !updated_.empty()) return nullptr;
  const ThreadScope scope(threads_);
  std::shared_ptr<Program>& program = appending_[joins];
  if (!program) program = compile_appending(program_->graph(), context_, joins);
  return program;
}

InferenceSession::InferenceSession(const Model& model, const SessionOptions& options,
                                   const std::vector<std::string>& fetch)
    : inference_(std::make_shared<Inference>(with_own_groups(model, options), options, fetch)) {}
InferenceSession::InferenceSession(InferenceSession&&) noexcept = default;
InferenceSession& InferenceSession::operator=(InferenceSession&&) noexcept = default;
InferenceSession::~InferenceSession() = default;

const std::vector<ValueInfo>& InferenceSession::inputs() const { return inference_->inputs; }
const std::vector<ValueInfo>& InferenceSession::overridable() const { return inference_->overridable; }
const std::vector<ValueInfo>& InferenceSession::outputs() const { return inference_->outputs; }

Tensors InferenceSession::run(const Tensors& inputs) const {
  refuse_unknown(inputs, {&inference_->inputs, &inference_->overridable});
  std::vector<const Tensor*> feeds;
  for (const ValueInfo& input : inference_->inputs) feeds.push_back(&feed_for(inputs, input.name, input.type));
  Tensors overrides;
  for (const ValueInfo& input : inference_->overridable) {
    if (const auto fed = inputs.find(input.name); fed != inputs.end()) overrides.insert(*fed);
  }
  std::vector<Tensor> results = inference_->run(std::move(feeds), overrides);
  make_exclusive(results);
  return name_results(inference_->outputs, std::move(results));
}

std::vector<Tensor> InferenceSession::run(std::span<const Tensor> inputs) const {
  require(inputs.size() == inference_->inputs.size(), "the model takes ", inference_->inputs.size(),
          " inputs, but was given ", inputs.size());
  std::vector<const Tensor*> feeds(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) feeds[i] = &inputs[i];
  std::vector<Tensor> results = inference_->run(std::move(feeds));
  make_exclusive(results);
  return results;
}

}  // namespace tenon
