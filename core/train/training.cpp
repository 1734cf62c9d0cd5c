#include "tenon/training.hpp"

#include <cmath>

#include "core/compile/schema.hpp"
#include "core/run/threads.hpp"
#include "core/session/feeds.hpp"
#include "core/support/hash.hpp"
#include "core/support/text.hpp"
#include "core/tensor/memory.hpp"
#include "core/train/inference_form.hpp"
#include "core/train/step.hpp"
#include "core/train/weights.hpp"

namespace tenon {
namespace {

// The names in state(). Checkpoints store them, so they never change.
constexpr std::string_view initializer_prefix = "initializer/";
constexpr std::string_view optimizer_prefix = "optimizer/";
constexpr const char* steps_name = "steps_done";
constexpr const char* rate_name = "rate_multiplier";

double scalar_of(const Tensor& tensor) {
  require(tensor.count() == 1, "expected one number, but found ", tensor);
  return tensor.to_vector<double>()[0];
}

Tensor master_copy(const Tensor& weight) {
  return halves.contains(weight.dtype()) ? weight.converted(DType::float32) : weight.clone();
}

}  // namespace

class TrainingSession::State {
 public:
  State(const Model& source, const SessionOptions& options, const TrainingOptions& training)
      : model(source.ir()),
        context(make_context(options)),
        threads(thread_count(options)),
        seed(options.seed),
        recompute(training.recompute),
        recipe(training, *context.registry) {
    model.graph = ir::clone(*model.graph);
    ir::Graph& graph = *model.graph;
    const std::string missing = describe_missing_ops(graph, *context.registry);
    require(missing.empty(), missing);
    const size_t input_count = graph.inputs.size();
    const ir::Value& loss_source =
        Compilation(graph, context).find_source(recipe.loss.operands[0], "the loss's output");
    initializers = prepare_weights(graph, *context.registry, {&loss_source}, training, seed);
    // Before IR 4, every initializer had to be an input too.
    if (graph.inputs.size() < input_count) model.ir_version = std::max<int64_t>(model.ir_version, 4);
    for (ir::Value* initializer : graph.initializers) stored[initializer->name] = initializer;
    assign_groups();
    inference_graph = ir::clone(graph);
    switch_to_inference(*inference_graph, *context.registry);
    describe_interface();
  }

  std::vector<Tensor> run(Pass pass, const Tensors& batch) {
    const ThreadScope scope(threads);
    std::vector<int> signature = {static_cast<int>(pass)};
    for (const ValueInfo& input : inputs) {
      if (pass == Pass::infer || input.type.dtype() != DType::undefined) continue;
      const Tensor& target = feed_for(batch, input.name);
      signature.insert(signature.end(), {static_cast<int>(target.dtype()), target.rank()});
    }
    auto found = programs.find(signature);
    if (found == programs.end()) {
      const size_t known = variables.initializers.size();
      const ir::Graph& graph = pass == Pass::evaluate || pass == Pass::infer ? *inference_graph : *model.graph;
      StepProgram made = compile_step(pass, {graph, context, recipe, weights, recompute}, batch, variables);
      // Earlier programs took the new variables for constants.
      if (variables.initializers.size() > known) programs.clear();
      found = programs.emplace(signature, std::move(made)).first;
      release_spare_memory();
    }
    return found->second.run(batch, mix(mix(seed, steps_done), batches_accumulated));
  }

  /// The weight in the type that the file has.
  Tensor exported(const std::string& name) const {
    return variables.initializers.at(name).on(nullptr).converted(stored.at(name)->type.dtype()).clone();
  }

  /// Converts each tensor for the variable of its name; nothing is changed yet.
  Tensor checked(const std::string& name, const Tensor& given) const {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      std::vector<std::string> names;
      for (const auto& [known, group] : weights) names.push_back(known);
      fail("the model has no weight '", name, "'", suggest(name, names));
    }
    const auto held = variables.initializers.find(name);
    const Tensor& like = held != variables.initializers.end() ? held->second : found->second->type;
    require(given.has_shape() && given.shape() == like.shape(), "'", name, "' is ", given, ", but ", like,
            " is expected");
    return within([&] { return "'" + name + "'"; }, [&] { return given.converted(like.dtype()).clone(); });
  }

  void assign(Tensors initializer_values) {
    for (auto& [name, tensor] : initializer_values) {
      if (!variables.initializers.contains(name)) programs.clear();
      variables.initializers[name] = std::move(tensor);
    }
  }

  void forget_accumulated() {
    for (const auto& [name, sum] : variables.accumulated) sum.copy_from(Tensor::filled(sum.dtype(), sum.shape(), 0));
    batches_accumulated = 0;
    accumulated_loss = 0;
  }

  ir::Model model;
  std::shared_ptr<ir::Graph> inference_graph;
  Context context;
  int threads;
  uint64_t seed;
  Setting recompute;
  Recipe recipe;
  std::vector<WeightInfo> initializers;
  std::map<std::string, ir::Value*> stored;
  std::map<std::string, size_t> weights;  // each with its group
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> model_inputs;
  std::vector<ValueInfo> model_outputs;

  TrainingVariables variables;
  std::map<std::vector<int>, StepProgram> programs;  // by pass, and the types of the targets
  int64_t steps_done = 0;
  int64_t batches_accumulated = 0;
  double accumulated_loss = 0;
  double rate_multiplier = 1;  // from set_learning_rate()
  double rate_factor = 1;

 private:
  void assign_groups() {
    for (const WeightInfo& info : initializers) {
      if (!info.trains) continue;
      const std::string& name = info.value.name;
      weights[name] = 0;
      Tensor& tensor = stored[name]->type;
      variables.initializers[name] = master_copy(tensor);
      // The graph needs only its type from here on, so it need not hold a second copy.
      if (!halves.contains(tensor.dtype())) tensor = variables.initializers[name];
    }
    for (size_t g = 0; g < recipe.groups.size(); ++g) {
      variables.rates.push_back(Tensor::filled(DType::float64, {}, 0));
      const Setting& pattern = recipe.groups[g].pattern;
      bool matched = false;
      for (auto& [name, group] : weights) {
        if (!pattern || !matches(*model.graph, pattern.key, name)) continue;
        group = g;
        matched = true;
      }
      if (pattern && !matched) pattern.refuse("the pattern '" + pattern.key + "' matches no weight that trains");
    }
  }

  void describe_interface() {
    const ir::Graph& graph = *model.graph;
    model_inputs = declared_inputs(graph);
    for (const ir::Output& output : inference_graph->outputs) {
      const ir::Declaration* declared = graph.declaration(output.name);
      model_outputs.push_back(describe_value(graph, output.name, declared != nullptr ? declared->type : Tensor()));
    }
    const Compilation names(graph, context);
    std::vector<const ir::Value*> read;
    std::vector<ValueInfo> targets;
    for (const std::string& name : recipe.loss.operands) {
      if (names.has_source(name)) {
        read.push_back(&names.find_source(name, ""));
      } else if (!name.empty()) {
        targets.push_back({name});
      }
    }
    for (const ir::Node* node : nodes_for_loss(graph, *context.registry, read)) {
      read.insert(read.end(), node->inputs.begin(), node->inputs.end());
    }
    std::copy_if(model_inputs.begin(), model_inputs.end(), std::back_inserter(inputs), [&](const ValueInfo& input) {
      return std::find(read.begin(), read.end(), &names.find_source(input.name, "")) != read.end();
    });
    inputs.insert(inputs.end(), targets.begin(), targets.end());
  }
};

TrainingSession::TrainingSession(const Model& model, const SessionOptions& options, const TrainingOptions& training)
    : state_(std::make_unique<State>(model, options, training)) {}
TrainingSession::TrainingSession(TrainingSession&&) noexcept = default;
TrainingSession& TrainingSession::operator=(TrainingSession&&) noexcept = default;
TrainingSession::~TrainingSession() = default;

const std::vector<ValueInfo>& TrainingSession::inputs() const { return state_->inputs; }
const std::vector<WeightInfo>& TrainingSession::initializers() const { return state_->initializers; }
const std::vector<ValueInfo>& TrainingSession::model_inputs() const { return state_->model_inputs; }
const std::vector<ValueInfo>& TrainingSession::model_outputs() const { return state_->model_outputs; }
int64_t TrainingSession::steps_done() const { return state_->steps_done; }

double TrainingSession::accumulate(const Tensors& batch) {
  const double loss = scalar_of(state_->run(Pass::accumulate, batch)[0]);
  ++state_->batches_accumulated;
  state_->accumulated_loss += loss;
  return loss;
}

double TrainingSession::step(const Tensors& batch) {
  State& s = *state_;
  const auto batches = static_cast<double>(s.batches_accumulated + 1);
  *s.variables.step.data<int64_t>() = s.steps_done + 1;
  *s.variables.scale.data<double>() = 1 / batches;
  for (size_t g = 0; g < s.recipe.groups.size(); ++g) {
    *s.variables.rates[g].data<double>() = s.recipe.groups[g].rate * s.rate_multiplier * s.rate_factor;
  }
  const Pass pass = s.batches_accumulated > 0 ? Pass::accumulated_update : Pass::update;
  const double loss = (scalar_of(s.run(pass, batch)[0]) + s.accumulated_loss) / batches;
  if (s.batches_accumulated > 0) s.forget_accumulated();
  ++s.steps_done;
  return loss;
}

double TrainingSession::learning_rate() const {
  return state_->recipe.groups.empty() ? 0 : state_->recipe.groups[0].rate * state_->rate_multiplier;
}

void TrainingSession::set_learning_rate(double rate) {
  require(std::isfinite(rate) && rate >= 0, "the learning rate is ", rate, ", but must be finite and not negative");
  require(!state_->recipe.groups.empty() && state_->recipe.groups[0].rate > 0,
          "a new learning rate scales the optimizer's own, so the session needs an optimizer whose lr is not 0");
  state_->rate_multiplier = rate / state_->recipe.groups[0].rate;
}

void TrainingSession::set_rate_factor(double factor) { state_->rate_factor = factor; }

std::map<std::string, Mean> TrainingSession::evaluate(const Tensors& batch) {
  const std::vector<Tensor> parts = state_->run(Pass::evaluate, batch);
  std::map<std::string, Mean> means;
  for (size_t i = 0; i < parts.size() / 2; ++i) {
    means[i == 0 ? "loss" : state_->recipe.metrics[i - 1].name] = {scalar_of(parts[2 * i]),
                                                                   scalar_of(parts[2 * i + 1])};
  }
  return means;
}

Tensors TrainingSession::gradients(const Tensors& batch) {
  std::vector<Tensor> results = state_->run(Pass::gradients, batch);
  make_exclusive(results);
  Tensors named;
  auto result = results.begin();
  for (const auto& [name, group] : state_->weights) named[name] = std::move(*result++);
  return named;
}

Tensors TrainingSession::run(const Tensors& inputs) {
  refuse_unknown(inputs, {&state_->model_inputs});
  std::vector<Tensor> results = state_->run(Pass::infer, inputs);
  make_exclusive(results);
  return name_results(state_->model_outputs, std::move(results));
}

Tensors TrainingSession::weights() const {
  Tensors copies;
  for (const auto& [name, group] : state_->weights) copies[name] = state_->exported(name);
  return copies;
}

void TrainingSession::set_weights(const Tensors& weights) {
  Tensors converted;
  for (const auto& [name, tensor] : weights) converted[name] = state_->checked(name, tensor);
  state_->assign(std::move(converted));
}

Tensors TrainingSession::state() const {
  Tensors all = {{steps_name, Tensor(Shape(), Ints{state_->steps_done})},
                 {rate_name, Tensor(Shape(), std::vector{state_->rate_multiplier})}};
  for (const auto& [name, tensor] : state_->variables.initializers)
    all[text(initializer_prefix, name)] = tensor.on(nullptr);
  for (const auto& [name, tensor] : state_->variables.optimizer) all[text(optimizer_prefix, name)] = tensor.on(nullptr);
  return all;
}

void TrainingSession::set_state(const Tensors& state) {
  State& s = *state_;
  Tensors initializers;
  Tensors optimizer;
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(initializer_prefix)) {
      const std::string own_name = name.substr(initializer_prefix.size());
      initializers[own_name] = s.checked(own_name, tensor);
    } else if (name.starts_with(optimizer_prefix)) {
      optimizer[name.substr(optimizer_prefix.size())] = tensor.clone();
    } else {
      require(name == steps_name || name == rate_name, "the saved state has the unknown entry '", name, "'");
    }
  }
  for (const auto& [name, group] : s.weights)
    require(initializers.contains(name), "the saved state lacks the weight '", name, "'");
  require(state.contains(steps_name) && state.contains(rate_name), "the saved state lacks its counters");
  const auto steps_done = static_cast<int64_t>(scalar_of(state.at(steps_name)));
  s.rate_multiplier = scalar_of(state.at(rate_name));
  s.steps_done = steps_done;
  s.programs.clear();
  s.assign(std::move(initializers));
  s.variables.optimizer = std::move(optimizer);
  s.variables.restored = steps_done > 0;
  s.forget_accumulated();
}

Model TrainingSession::model() const {
  auto trained = std::make_shared<ir::Model>(state_->model);
  trained->graph = ir::clone(*state_->inference_graph);
  for (ir::Value* initializer : trained->graph->initializers) {
    if (state_->variables.initializers.contains(initializer->name))
      initializer->type = state_->exported(initializer->name);
  }
  return Model(trained);
}

}  // namespace tenon
