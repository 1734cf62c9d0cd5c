#include <optional>

#include "core/replicas/groups.hpp"
#include "core/session/compilation.hpp"
#include "core/session/feeds.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/interruption.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {

struct InferenceSession::State {
  State(const Model& source, const SessionOptions& options, std::vector<std::string> fetched)
      : model(source),
        context(make_context(options)),
        threads(threads_for(options.threads)),
        seed(options.seed),
        fetch(std::move(fetched)),
        inputs(declared_inputs(*source.ir().graph)),
        overridable(declared_inputs(*source.ir().graph, true)),
        check_symbols(inputs) {
    program = compile({});
    for (const ir::Output& output : program->graph().outputs) {
      outputs.push_back(describe_value(*source.ir().graph, output.name, output.value->type));
    }
    // The program has the weights in the form that it needs.
    if (overridable.empty()) model.reset();
    release_spare_memory();
  }

  /// Its feeds are the inputs, and then by name the state and the initializers in `fed`.
  std::shared_ptr<Program> compile(std::set<std::string> fed) {
    const ThreadScope scope(threads);
    const ir::Graph& source = *model->ir().graph;
    for (const auto& [name, tensor] : state) fed.insert(name);
    Compilation compilation(source, context, fed);
    compilation.lower();
    const size_t known_state = state.size();
    for (const ir::Value* initializer : source.initializers) {
      if (compilation.context.unexpected_state.contains(initializer->name))
        state[initializer->name] = initializer->type.clone();
    }
    if (state.size() > known_state) return compile(fed);
    for (const ir::Output& output : source.outputs) {
      compilation.graph->add_output(output.name, compilation.emitter.resolve(output.value, compilation.bindings));
    }
    for (const std::string& name : fetch)
      compilation.graph->add_output(name, compilation.find(name, "the fetched value"));
    return compilation.finish();
  }

  /// `feeds` holds the inputs; `overrides` are initializers that are fed.
  std::vector<Tensor> run(std::vector<const Tensor*> feeds, const Tensors& overrides) {
    check_symbols(feeds);
    const ThreadScope scope(threads);
    std::unique_lock lock(mutex, std::defer_lock);
    if (!state.empty() || !overrides.empty()) lock.lock();
    const Program* chosen = program.get();
    if (!overrides.empty()) {
      std::set<std::string> names;
      for (const auto& [name, tensor] : overrides) names.insert(name);
      std::shared_ptr<Program>& variant = variants[names];
      if (!variant) variant = compile(names);
      chosen = variant.get();
    }
    for (const ir::Value* variable : std::span(chosen->graph().inputs).subspan(inputs.size())) {
      const auto fed = overrides.find(variable->name);
      const auto kept = state.find(variable->name);
      if (fed != overrides.end() && kept != state.end()) {
        require(is_compatible(fed->second, kept->second), "the input '", variable->name, "' is ", fed->second, ", but ",
                kept->second, " is expected");
        kept->second = fed->second.clone();
      }
      feeds.push_back(kept != state.end() ? &kept->second : &fed->second);
    }
    if (state.empty() && lock) lock.unlock();
    // A run that updates initializers is not stopped half way.
    std::optional<Interruption> shield;
    if (!state.empty()) shield.emplace(nullptr);
    std::vector<Tensor> results = chosen->run(feeds, mix(seed, runs.fetch_add(1, std::memory_order_relaxed)));
    make_exclusive(results);
    return results;
  }

  std::optional<Model> model;
  Context context;
  int threads;
  uint64_t seed;
  std::vector<std::string> fetch;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> overridable;
  std::vector<ValueInfo> outputs;
  SymbolCheck check_symbols;
  std::shared_ptr<Program> program;
  std::atomic<uint64_t> runs = 0;

  std::mutex mutex;  // runs that update state take turns
  Tensors state;
  std::map<std::set<std::string>, std::shared_ptr<Program>> variants;  // by the initializers that are fed
};

InferenceSession::InferenceSession(const Model& model, const SessionOptions& options,
                                   const std::vector<std::string>& fetch)
    : state_(std::make_unique<State>(with_own_groups(model, options), options, fetch)) {}
InferenceSession::InferenceSession(InferenceSession&&) noexcept = default;
InferenceSession& InferenceSession::operator=(InferenceSession&&) noexcept = default;
InferenceSession::~InferenceSession() = default;

const std::vector<ValueInfo>& InferenceSession::inputs() const { return state_->inputs; }
const std::vector<ValueInfo>& InferenceSession::overridable() const { return state_->overridable; }
const std::vector<ValueInfo>& InferenceSession::outputs() const { return state_->outputs; }

Tensors InferenceSession::run(const Tensors& inputs) const {
  refuse_unknown(inputs, {&state_->inputs, &state_->overridable});
  std::vector<const Tensor*> feeds;
  for (const ValueInfo& input : state_->inputs) feeds.push_back(&feed_for(inputs, input.name, input.type));
  Tensors overrides;
  for (const ValueInfo& input : state_->overridable) {
    if (const auto fed = inputs.find(input.name); fed != inputs.end()) overrides.insert(*fed);
  }
  return name_results(state_->outputs, state_->run(std::move(feeds), overrides));
}

std::vector<Tensor> InferenceSession::run(std::span<const Tensor> inputs) const {
  require(inputs.size() == state_->inputs.size(), "the model takes ", state_->inputs.size(), " inputs, but was given ",
          inputs.size());
  std::vector<const Tensor*> feeds(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) feeds[i] = &inputs[i];
  return state_->run(std::move(feeds), {});
}

}  // namespace tenon
