#include "tenon/training.hpp"

#include <cmath>
#include <utility>

#include "core/session/feeds.hpp"
#include "core/support/hash.hpp"
#include "core/train/session_state.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {

Tensors CarriedValues::added_to(Tensors batch, const std::vector<Carried>& carried) const {
  for (const Carried& one : carried) {
    const auto held = values.find(one.input.name);
    const Tensor value = held != values.end() ? held->second : one.required_initial(batch);
    const Shape needed = one.needed_shape(value.shape(), batch);
    require(std::ranges::equal(needed, value.shape(), std::less_equal()), "the state '", one.input.name, "' is ", value,
            ", but this batch needs the shape ", needed, "; only a new epoch can start a larger one");
    batch[one.input.name] = needed == value.shape() ? value : leading_part(value, needed);
  }
  return batch;
}

void CarriedValues::advance(Tensors& results, const std::vector<Carried>& carried) {
  for (const Carried& one : carried) one.check(results.at(next_value_name(one)));
  for (const Carried& one : carried) values[one.input.name] = std::move(results.extract(next_value_name(one)).mapped());
}

TrainingSession::State::State(const Model& source, const SessionOptions& options, const TrainingOptions& training)
    : setup(source, options, training),
      variables{setup.model.master_weights()},
      threads_(setup.layout.replicas.threads(options)),
      seed_(options.seed) {
  for (size_t g = 0; g < setup.recipe.groups.size(); ++g)
    variables.rates.push_back(Tensor::filled(DType::float64, {}, 0));
}

Batch TrainingSession::State::as_batch(const Tensors& arrays) const {
  if (setup.layout.replicas.count() > 1) return split_along_first_axis(arrays, setup.model.interface().batch);
  return {1, [&](int64_t /*first*/, int64_t /*count*/) { return arrays; }};
}

SharedStep TrainingSession::State::share(const Batch& batch) {
  return {setup, variables, batch, std::bind_front(&State::run, this)};
}

Tensors TrainingSession::State::run(Pass pass, const Tensors& batch, int64_t first_sample) {
  const ThreadScope scope(threads_);
  const StepProgram& program = programs.get(pass, setup, batch, variables);
  uint64_t key = mix(mix(seed_, progress.steps_done), progress.batches_accumulated);
  if (first_sample != 0) key = mix(key, first_sample);
  const std::vector<Carried>& carried = setup.model.interface().carried;
  if (carried.empty() || pass == Pass::infer) return program.run(batch, key);

  CarriedValues& series = pass == Pass::evaluate ? validation_values : training_values;
  Tensors results = program.run(series.added_to(batch, carried), key);
  if (pass != Pass::gradients) series.advance(results, carried);
  return results;
}

Mean TrainingSession::State::train(Pass pass, const Batch& batch) {
  statistics_differ_ = setup.layout.lanes() > 1;
  const Mean loss = share(batch).train(pass);
  return setup.recipe.accumulates_by_targets ? loss : Mean{loss.sum, 1};
}

void TrainingSession::State::align_statistics() {
  if (!std::exchange(statistics_differ_, false)) return;
  Tensors statistics = variables.initializers;
  std::erase_if(statistics, [&](const auto& entry) { return setup.model.weights().contains(entry.first); });
  setup.layout.align(statistics);
}

void TrainingSession::State::forget_accumulated() {
  set_to_zero(variables.accumulated);
  progress.batches_accumulated = 0;
  progress.accumulated_loss = {};
}

TrainingSession::TrainingSession(const Model& model, const SessionOptions& options, const TrainingOptions& training)
    : state_(std::make_unique<State>(model, options, training)) {}
TrainingSession::TrainingSession(TrainingSession&&) noexcept = default;
TrainingSession& TrainingSession::operator=(TrainingSession&&) noexcept = default;
TrainingSession::~TrainingSession() = default;

const std::vector<ValueInfo>& TrainingSession::inputs() const { return state_->setup.model.interface().batch; }
const std::vector<WeightInfo>& TrainingSession::initializers() const { return state_->setup.model.infos(); }
const std::vector<ValueInfo>& TrainingSession::model_inputs() const {
  return state_->setup.model.interface().model_inputs;
}
const std::vector<ValueInfo>& TrainingSession::model_outputs() const {
  return state_->setup.model.interface().model_outputs;
}
const Replicas& TrainingSession::replicas() const { return state_->setup.layout.replicas; }
int64_t TrainingSession::steps_done() const { return state_->progress.steps_done; }

std::set<int64_t> TrainingSession::part_sizes(int64_t samples) const {
  return tenon::part_sizes(samples, state_->setup.layout, state_->setup.model.stage());
}

double TrainingSession::accumulate(const Tensors& batch) { return accumulate(state_->as_batch(batch)); }
double TrainingSession::step(const Tensors& batch) { return step(state_->as_batch(batch)); }
std::map<std::string, Mean> TrainingSession::evaluate(const Tensors& batch) {
  return evaluate(state_->as_batch(batch));
}

double TrainingSession::accumulate(const Batch& batch) {
  const Mean loss = state_->train(Pass::accumulate, batch);
  ++state_->progress.batches_accumulated;
  state_->progress.accumulated_loss += loss;
  return loss.value();
}

double TrainingSession::step(const Batch& batch) {
  const Recipe& recipe = state_->setup.recipe;
  TrainingVariables& variables = state_->variables;
  Progress& progress = state_->progress;
  const auto batches = static_cast<double>(progress.batches_accumulated + 1);
  *variables.step.data<int64_t>() = progress.steps_done + 1;
  *variables.scale.data<double>() = recipe.accumulates_by_targets ? 1 : 1 / batches;
  *variables.earlier_weight.data<double>() = progress.accumulated_loss.weight;
  for (size_t g = 0; g < recipe.groups.size(); ++g) {
    *variables.rates[g].data<double>() = recipe.groups[g].rate * progress.rate_multiplier * progress.rate_factor;
  }
  Mean loss = state_->train(batches > 1 ? Pass::accumulated_update : Pass::update, batch);
  loss += progress.accumulated_loss;
  if (batches > 1) state_->forget_accumulated();
  ++progress.steps_done;
  return loss.value();
}

void TrainingSession::start_epoch() { state_->training_values = {}; }
void TrainingSession::start_validation() { state_->validation_values = {}; }

double TrainingSession::learning_rate() const {
  const std::vector<WeightGroup>& groups = state_->setup.recipe.groups;
  return groups.empty() ? 0 : groups[0].rate * state_->progress.rate_multiplier;
}

void TrainingSession::set_learning_rate(double rate) {
  const std::vector<WeightGroup>& groups = state_->setup.recipe.groups;
  require(std::isfinite(rate) && rate >= 0, "the learning rate is ", rate, ", but must be finite and not negative");
  require(!groups.empty() && groups[0].rate > 0,
          "a new learning rate scales the optimizer's own, so the session needs an optimizer whose lr is not 0");
  state_->progress.rate_multiplier = rate / groups[0].rate;
}

void TrainingSession::set_rate_factor(double factor) { state_->progress.rate_factor = factor; }

std::map<std::string, Mean> TrainingSession::evaluate(const Batch& batch) {
  state_->align_statistics();
  return state_->share(batch).evaluate();
}

bool TrainingSession::lower_is_better(const std::string& result) const {
  const Recipe& recipe = state_->setup.recipe;
  if (result == recipe.loss.name) return true;
  const auto metric = std::ranges::find(recipe.metrics, result, &Measure::name);
  require(metric != recipe.metrics.end(), "the session has no metric '", result, "'");
  return metric->lower_is_better;
}

Tensors TrainingSession::gradients(const Tensors& batch) {
  const Batch whole = state_->as_batch(batch);
  return exclusive(state_->share(whole).gradients());
}

Tensors TrainingSession::run(const Tensors& inputs) {
  require(state_->setup.model.stage() == nullptr,
          "no replica of a pipeline holds the whole model; save it, and run that");
  refuse_unknown(inputs, {&model_inputs()});
  return exclusive(state_->run(Pass::infer, inputs, 0));
}

}  // namespace tenon
