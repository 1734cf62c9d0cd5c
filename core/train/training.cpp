#include "tenon/training.hpp"

#include <cmath>
#include <utility>

#include "core/session/feeds.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/memory.hpp"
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
    : setup(source, options, training), threads_(setup.layout.replicas.threads(options)), seed_(options.seed) {
  const MappingScope outside = outside_of(setup.context.limit);
  variables.initializers = setup.model.master_weights();
  for (size_t g = 0; g < setup.recipe.groups.size(); ++g)
    variables.rates.push_back(Tensor::filled(DType::float64, {}, 0));
}

Batch TrainingSession::State::as_batch(const Tensors& arrays) const {
  if (setup.layout.replicas.count() > 1) return split_along_first_axis(arrays, setup.model.interface().batch);
  return {1, [&](int64_t /*first*/, int64_t /*count*/) { return arrays; }};
}

SharedStep TrainingSession::State::share(const Batch& batch, Fetch& fetch) {
  require(fetch.names.empty() || setup.model.stage() == nullptr,
          "a pipeline fetches no values; set train.pipeline to false");
  return {setup, variables, batch, std::bind_front(&State::run, this, std::ref(fetch))};
}

Tensors TrainingSession::State::run(Fetch& fetch, Pass pass, const Tensors& batch, int64_t first_sample) {
  const ThreadScope scope(threads_);
  uint64_t key = mix(mix(seed_, progress.steps_done - steps_before_seed_), progress.batches_accumulated);
  if (first_sample != 0) key = mix(key, first_sample);
  const std::vector<Carried>& carried = setup.model.interface().carried;
  const bool carries = !carried.empty() && pass != Pass::infer;
  CarriedValues& series = pass == Pass::evaluate ? validation_values : training_values;
  const auto run_on = [&](const Tensors& feeds) {
    while (true) {
      try {
        return programs.get(pass, fetch.names, setup, batch, variables).run(feeds, key);
      } catch (const OverLimit&) {
        if (is_inference(pass) || !programs.become_thriftier()) throw;
      }
    }
  };
  Tensors results = carries ? run_on(series.added_to(batch, carried)) : run_on(batch);
  if (carries && pass != Pass::gradients && pass != Pass::dry) series.advance(results, carried);
  for (const std::string& name : fetch.names) fetch.values[name] = results.at(fetched_name(name));
  return results;
}

Mean TrainingSession::State::train(Pass pass, const Batch& batch, Fetch& fetch) {
  statistics_differ_ = setup.layout.lanes() > 1;
  const Mean loss = share(batch, fetch).train(pass);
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
  for (const auto& [term, sums] : variables.accumulated_terms) {
    set_to_zero(sums.gradients);
    set_to_zero({{"loss", sums.loss}, {"weight", sums.weight}});
  }
  progress.batches_accumulated = 0;
  progress.accumulated_loss = {};
}

void TrainingSession::State::set_seed(uint64_t seed) {
  seed_ = seed;
  steps_before_seed_ = progress.steps_done;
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
void TrainingSession::set_seed(uint64_t seed) { state_->set_seed(seed); }

std::set<int64_t> TrainingSession::part_sizes(int64_t samples) const {
  return tenon::part_sizes(samples, state_->setup.layout, state_->setup.model.stage());
}

double TrainingSession::accumulate(const Tensors& batch) { return accumulate(batch, {}).loss; }
double TrainingSession::accumulate(const Batch& batch) { return state_->accumulate(batch, {}).loss; }
double TrainingSession::step(const Tensors& batch) { return step(batch, {}).loss; }
double TrainingSession::step(const Batch& batch) { return state_->step(batch, {}).loss; }

StepResult TrainingSession::accumulate(const Tensors& batch, const Names& fetch) {
  return state_->accumulate(state_->as_batch(batch), {fetch});
}

StepResult TrainingSession::step(const Tensors& batch, const Names& fetch) {
  return state_->step(state_->as_batch(batch), {fetch});
}

StepResult TrainingSession::dry_step(const Tensors& batch, const Names& fetch) {
  require(state_->setup.model.stage() == nullptr, "a pipeline takes no dry step; set train.pipeline to false");
  Fetch asked{fetch};
  const double loss = state_->train(Pass::dry, state_->as_batch(batch), asked).sum;
  return {loss, exclusive(std::move(asked.values))};
}

std::map<std::string, Mean> TrainingSession::evaluate(const Tensors& batch) {
  return evaluate(state_->as_batch(batch));
}

StepResult TrainingSession::State::accumulate(const Batch& batch, Fetch fetch) {
  const Mean loss = train(Pass::accumulate, batch, fetch);
  ++progress.batches_accumulated;
  progress.accumulated_loss += loss;
  return {loss.value(), exclusive(std::move(fetch.values))};
}

StepResult TrainingSession::State::step(const Batch& batch, Fetch fetch) {
  const Recipe& recipe = setup.recipe;
  const auto batches = static_cast<double>(progress.batches_accumulated + 1);
  *variables.step.data<int64_t>() = progress.steps_done + 1;
  *variables.scale.data<double>() = recipe.accumulates_by_targets ? 1 : 1 / batches;
  *variables.earlier_weight.data<double>() = progress.accumulated_loss.weight;
  for (size_t g = 0; g < recipe.groups.size(); ++g) {
    *variables.rates[g].data<double>() = recipe.groups[g].rate * progress.rate_multiplier * progress.rate_factor;
  }
  Mean loss = train(batches > 1 ? Pass::accumulated_update : Pass::update, batch, fetch);
  // Several terms that count their targets have been added up in the graph.
  if (!recipe.accumulates_by_targets || recipe.losses.size() == 1) loss += progress.accumulated_loss;
  if (batches > 1) forget_accumulated();
  ++progress.steps_done;
  return {loss.value(), exclusive(std::move(fetch.values))};
}

void TrainingSession::start_epoch() { state_->training_values = {}; }

void TrainingSession::start_validation() {
  state_->validation_values = {};
  state_->validation_tallies.clear();
  state_->is_validating = true;
}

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

void TrainingSession::set_optimizer(const Setting& optimizer) {
  TrainingSetup& setup = state_->setup;
  TrainingVariables& variables = state_->variables;
  require(static_cast<bool>(optimizer), "the optimizer's settings are missing");
  Recipe recipe = setup.recipe;
  recipe.read_optimizer(optimizer, *setup.context.registry);
  if (!variables.optimizer.empty() && setup.recipe.optimizer != nullptr && recipe.optimizer != setup.recipe.optimizer)
    optimizer["type"].refuse("the session has the state of another optimizer, so the type cannot change any more");
  setup.model.assign_groups(recipe, setup.layout);
  if (!recipe.differs_only_in_rates(setup.recipe)) {
    state_->programs.clear();
    variables.rates.clear();
    for (size_t g = 0; g < recipe.groups.size(); ++g) variables.rates.push_back(Tensor::filled(DType::float64, {}, 0));
    variables.restored = false;  // the new settings may need more state
  }
  setup.recipe = std::move(recipe);
  state_->progress.rate_multiplier = 1;
}

std::map<std::string, Mean> TrainingSession::evaluate(const Batch& batch) {
  state_->align_statistics();
  Fetch nothing;
  Tallies own;
  add_tallies(own, state_->share(batch, nothing).evaluate(), state_->setup.recipe);
  std::map<std::string, Mean> results = results_of(own, state_->setup);
  if (state_->is_validating) add_tallies(state_->validation_tallies, own, state_->setup.recipe);
  return results;
}

std::map<std::string, double> TrainingSession::finish_validation() {
  const Tallies tallies = std::exchange(state_->validation_tallies, {});
  state_->is_validating = false;
  require(!tallies.empty(), "no batch was evaluated since start_validation()");
  std::map<std::string, double> results;
  for (const auto& [name, mean] : results_of(tallies, state_->setup)) results[name] = mean.value();
  return results;
}

Names TrainingSession::dispensable_losses() const {
  const Recipe& recipe = state_->setup.recipe;
  Names outputs;
  for (const Measure& term : recipe.losses) {
    if (term.op == nullptr && !recipe.metrics.empty()) outputs.push_back(term.operands[0]);
  }
  return outputs;
}

void TrainingSession::release_programs() {
  state_->programs.clear();
  release_spare_memory();
}

bool TrainingSession::lower_is_better(const std::string& result) const {
  const Recipe& recipe = state_->setup.recipe;
  if (result == "loss") return true;
  const auto metric = std::ranges::find(recipe.metrics, result, &Measure::name);
  require(metric != recipe.metrics.end(), "the session has no metric '", result, "'");
  return metric->lower_is_better;
}

Tensors TrainingSession::gradients(const Tensors& batch) {
  const Batch whole = state_->as_batch(batch);
  Fetch nothing;
  return exclusive(state_->share(whole, nothing).gradients());
}

Tensors TrainingSession::run(const Tensors& inputs) { return run(inputs, {}); }

Tensors TrainingSession::run(const Tensors& inputs, const Names& fetch) {
  require(state_->setup.model.stage() == nullptr,
          "no replica of a pipeline holds the whole model; save it, and run that");
  refuse_unknown(inputs, {&model_inputs()});
  Fetch asked{fetch};
  Tensors results = state_->run(asked, Pass::infer, inputs, 0);
  if (!fetch.empty()) results = std::move(asked.values);
  return exclusive(std::move(results));
}

}  // namespace tenon
