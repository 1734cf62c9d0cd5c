#include "tenon/training.hpp"

#include <cmath>
#include <utility>

#include "core/packs/schema.hpp"
#include "core/replicas/agreement.hpp"
#include "core/session/feeds.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/memory.hpp"
#include "core/train/inference_form.hpp"
#include "core/train/shared_step.hpp"
#include "core/train/weights.hpp"
#include "tenon/support/text.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

// The names in state(). Checkpoints store them, so they never change.
constexpr std::string_view initializer_prefix = "initializer/";
constexpr std::string_view optimizer_prefix = "optimizer/";
constexpr const char* steps_name = "steps_done";
constexpr const char* rate_name = "rate_multiplier";

Tensor master_copy(const Tensor& weight) {
  return halves.contains(weight.dtype()) ? weight.converted(DType::float32) : weight.clone();
}

}  // namespace

class TrainingSession::State {
 public:
  State(const Model& source, const SessionOptions& options, const TrainingOptions& training)
      : model(source.ir()),
        context(make_context(options)),
        layout{join_for_training(model, options, training)},
        threads(layout.replicas.threads(options)),
        seed(options.seed),
        recompute(training.recompute),
        recipe(training, *context.registry) {
    model.graph = ir::clone(*model.graph);
    ir::Graph& graph = *model.graph;
    const std::string missing = describe_missing_ops(graph, *context.registry);
    require(missing.empty(), missing);
    layout.groupings = keep_own_groups(model, layout.replicas);
    const size_t input_count = graph.inputs.size();
    const ir::Value& loss_source =
        Compilation(graph, context).find_source(recipe.loss.operands[0], "the loss's output");
    initializers = prepare_weights(graph, *context.registry, {&loss_source}, training, seed);
    // Before IR 4, every initializer had to be an input too.
    if (graph.inputs.size() < input_count) model.ir_version = std::max<int64_t>(model.ir_version, 4);
    for (ir::Value* initializer : graph.initializers) stored[initializer->name] = initializer;
    lay_out(training);
    assign_groups();
    inference_graph = ir::clone(graph);
    switch_to_inference(*inference_graph, *context.registry);
    describe_interface();
    drop_other_stages();
  }

  StepSource source(const ir::Graph& graph) const {
    return {graph, context, recipe, weights, recompute, layout, stage ? &*stage : nullptr};
  }

  /// Calls f with the SharedStep of a batch.
  template <class F>
  auto share(const Batch& batch, F f) {
    const StepSource shared = source(*model.graph);
    SharedStep step(shared, variables, batch, std::bind_front(&State::run, this));
    return f(step);
  }

  Batch as_batch(const Tensors& arrays) const {
    if (layout.replicas.count() > 1) return split_along_first_axis(arrays, inputs);
    return {1, [&](int64_t /*first*/, int64_t /*count*/) { return arrays; }};
  }

  double train(Pass pass, const Batch& batch) {
    statistics_differ = layout.lanes() > 1;
    return share(batch, [&](SharedStep& step) { return step.train(pass); });
  }

  /// Gives every replica the running statistics that are saved, for the model's inference form.
  void align_statistics() {
    if (!std::exchange(statistics_differ, false)) return;
    Tensors statistics = variables.initializers;
    std::erase_if(statistics, [&](const auto& entry) { return weights.contains(entry.first); });
    layout.align(statistics);
  }

  Tensors run(Pass pass, const Tensors& batch, int64_t first_sample) {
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
      StepProgram made = compile_step(pass, source(graph), batch, variables);
      // Earlier programs took the new variables for constants.
      if (variables.initializers.size() > known) programs.clear();
      found = programs.emplace(signature, std::move(made)).first;
      release_spare_memory();
    }
    const uint64_t key = mix(mix(seed, steps_done), batches_accumulated);
    return found->second.run(batch, first_sample == 0 ? key : mix(key, first_sample));
  }

  /// The weight in the type that the file has.
  Tensor exported(const std::string& name) const {
    return variables.initializers.at(name).on(nullptr).converted(stored.at(name)->type.dtype()).clone();
  }

  /// Those that this replica holds.
  Tensors exported_initializers() const {
    Tensors own;
    for (const auto& [name, value] : stored) {
      if (layout.holds(name, layout.replicas.rank()))
        own[name] = variables.initializers.contains(name) ? exported(name) : value->type;
    }
    return own;
  }

  Model model_with(const Tensors& whole_initializers) const {
    auto trained = std::make_shared<ir::Model>(model);
    trained->graph = ir::clone(*inference_graph);
    for (ir::Value* initializer : trained->graph->initializers)
      initializer->type = whole_initializers.at(initializer->name);
    return Model(trained);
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
    set_to_zero(variables.accumulated);
    batches_accumulated = 0;
    accumulated_loss = 0;
  }

  ir::Model model;
  std::shared_ptr<ir::Graph> inference_graph;
  Context context;
  Layout layout;
  std::optional<Stage> stage;
  int threads;
  uint64_t seed;
  Setting recompute;
  Recipe recipe;
  std::vector<WeightInfo> initializers;
  std::map<std::string, ir::Value*> stored;
  std::map<std::string, size_t> weights;  // those that this replica holds, each with its group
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
  bool statistics_differ = false;  // between replicas

 private:
  /// The model's values that the loss reads.
  std::vector<const ir::Value*> loss_sources() const {
    const Compilation names(*model.graph, context);
    std::vector<const ir::Value*> read;
    for (const std::string& name : recipe.loss.operands) {
      if (names.has_source(name)) read.push_back(&names.find_source(name, ""));
    }
    return read;
  }

  void lay_out(const TrainingOptions& training) {
    layout.shards_optimizer = recipe.shards_optimizer;
    for (const auto& [name, value] : stored) layout.shapes[name] = value->type.shape();
    const std::vector<const ir::Value*> read = loss_sources();
    TrainedGraph graph{*model.graph, nodes_for_loss(*model.graph, *context.registry, read), read};
    for (const WeightInfo& info : initializers) {
      if (info.trains) graph.weights.insert(info.value.name);
    }
    stage = plan_stage(graph, context, training.pipeline, layout);
  }

  void drop_other_stages() {
    for (const ir::Graph* graph : {model.graph.get(), inference_graph.get()}) {
      for (ir::Value* value : graph->initializers) {
        if (!layout.holds(value->name, layout.replicas.rank())) value->type = Tensor::of_type(*value->type.abi());
      }
    }
    std::erase_if(weights, [&](const auto& entry) { return !variables.initializers.contains(entry.first); });
  }

  void assign_groups() {
    for (const WeightInfo& info : initializers) {
      if (!info.trains) continue;
      const std::string& name = info.value.name;
      weights[name] = 0;
      if (!layout.holds(name, layout.replicas.rank())) continue;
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
    std::vector<const ir::Value*> read = loss_sources();
    std::vector<ValueInfo> targets;
    for (const std::string& name : recipe.loss.operands) {
      if (!name.empty() && !names.has_source(name)) targets.push_back({name});
    }
    for (const ir::Node* node : nodes_for_loss(graph, *context.registry, read)) {
      read.insert(read.end(), node->inputs.begin(), node->inputs.end());
    }
    const std::set<const ir::Value*> needed(read.begin(), read.end());
    std::copy_if(model_inputs.begin(), model_inputs.end(), std::back_inserter(inputs),
                 [&](const ValueInfo& input) { return needed.contains(&names.find_source(input.name, "")); });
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

const Replicas& TrainingSession::replicas() const { return state_->layout.replicas; }

std::set<int64_t> TrainingSession::part_sizes(int64_t samples) const {
  return tenon::part_sizes(samples, state_->layout, state_->stage ? &*state_->stage : nullptr);
}

double TrainingSession::accumulate(const Tensors& batch) { return accumulate(state_->as_batch(batch)); }
double TrainingSession::step(const Tensors& batch) { return step(state_->as_batch(batch)); }
std::map<std::string, Mean> TrainingSession::evaluate(const Tensors& batch) {
  return evaluate(state_->as_batch(batch));
}

double TrainingSession::accumulate(const Batch& batch) {
  const double loss = state_->train(Pass::accumulate, batch);
  ++state_->batches_accumulated;
  state_->accumulated_loss += loss;
  return loss;
}

double TrainingSession::step(const Batch& batch) {
  State& s = *state_;
  const auto batches = static_cast<double>(s.batches_accumulated + 1);
  *s.variables.step.data<int64_t>() = s.steps_done + 1;
  *s.variables.scale.data<double>() = 1 / batches;
  for (size_t g = 0; g < s.recipe.groups.size(); ++g) {
    *s.variables.rates[g].data<double>() = s.recipe.groups[g].rate * s.rate_multiplier * s.rate_factor;
  }
  const Pass pass = s.batches_accumulated > 0 ? Pass::accumulated_update : Pass::update;
  const double loss = (s.train(pass, batch) + s.accumulated_loss) / batches;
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

std::map<std::string, Mean> TrainingSession::evaluate(const Batch& batch) {
  state_->align_statistics();
  return state_->share(batch, std::mem_fn(&SharedStep::evaluate));
}

bool TrainingSession::lower_is_better(const std::string& result) const {
  const Recipe& recipe = state_->recipe;
  if (result == recipe.loss.name) return true;
  const auto metric = std::ranges::find(recipe.metrics, result, &Measure::name);
  require(metric != recipe.metrics.end(), "the session has no metric '", result, "'");
  return metric->lower_is_better;
}

Tensors TrainingSession::gradients(const Tensors& batch) {
  return exclusive(state_->share(state_->as_batch(batch), std::mem_fn(&SharedStep::gradients)));
}

Tensors TrainingSession::run(const Tensors& inputs) {
  require(!state_->stage, "no replica of a pipeline holds the whole model; save it, and run that");
  refuse_unknown(inputs, {&state_->model_inputs});
  return exclusive(state_->run(Pass::infer, inputs, 0));
}

Tensors TrainingSession::weights() const {
  Tensors copies;
  for (const auto& [name, group] : state_->weights) copies[name] = state_->exported(name);
  return state_->layout.collect_everywhere(copies);
}

void TrainingSession::set_weights(const Tensors& weights) {
  Tensors own = state_->layout.cut(weights, Layout::Kind::initializers, replicas().rank());
  for (auto& [name, tensor] : own) tensor = state_->checked(name, tensor);
  state_->assign(std::move(own));
}

Tensors TrainingSession::state() const {
  const State& s = *state_;
  const Tensors initializers = s.layout.collect(s.variables.initializers, Layout::Kind::initializers);
  const Tensors optimizer = s.layout.collect(s.variables.optimizer, Layout::Kind::optimizer);
  if (!replicas().leads()) return {};
  Tensors all = {{steps_name, Tensor(Shape(), Ints{s.steps_done})},
                 {rate_name, Tensor(Shape(), std::vector{s.rate_multiplier})}};
  for (const auto& [name, tensor] : initializers) all[text(initializer_prefix, name)] = tensor;
  for (const auto& [name, tensor] : optimizer) all[text(optimizer_prefix, name)] = tensor;
  return all;
}

void TrainingSession::set_state(const Tensors& state) {
  State& s = *state_;
  Tensors initializers;
  Tensors optimizer;
  Tensors counters;
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(initializer_prefix)) {
      initializers[name.substr(initializer_prefix.size())] = tensor;
    } else if (name.starts_with(optimizer_prefix)) {
      optimizer[name.substr(optimizer_prefix.size())] = tensor;
    } else {
      require(name == steps_name || name == rate_name, "the saved state has the unknown entry '", name, "'");
      counters[name] = tensor;
    }
  }
  counters = replicas().broadcast(counters);
  initializers = s.layout.distribute(initializers, Layout::Kind::initializers);
  optimizer = s.layout.distribute(optimizer, Layout::Kind::optimizer);
  for (auto& [name, tensor] : initializers) tensor = s.checked(name, tensor);
  for (auto& [name, tensor] : optimizer) tensor = tensor.clone();
  for (const auto& [name, group] : s.weights)
    require(initializers.contains(name), "the saved state lacks the weight '", name, "'");
  require(counters.size() == 2, "the saved state lacks its counters");
  const auto counter = [&](const char* name) {
    constexpr double largest = 0x1p53;
    const double number = scalar_of(counters.at(name));
    require(number >= 0 && number <= largest, "the saved state's ", name, " is ", number, ", which is out of range");
    return number;
  };
  const auto steps_done = static_cast<int64_t>(counter(steps_name));
  s.rate_multiplier = counter(rate_name);
  s.steps_done = steps_done;
  s.programs.clear();
  s.assign(std::move(initializers));
  s.variables.optimizer = std::move(optimizer);
  s.variables.restored = steps_done > 0;
  s.forget_accumulated();
}

Model TrainingSession::model() const {
  return state_->model_with(state_->layout.collect_everywhere(state_->exported_initializers()));
}

void TrainingSession::save(const std::filesystem::path& file) const {
  const Tensors whole = state_->layout.collect(state_->exported_initializers(), Layout::Kind::initializers);
  if (replicas().leads()) state_->model_with(whole).save(file);
}

}  // namespace tenon
