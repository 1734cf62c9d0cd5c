// Reading and replacing a training session's tensors: its weights, all that a checkpoint holds, and the trained model.
#include <cstring>

#include "core/train/session_state.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// The names in state(). Checkpoints store them, so they never change.
constexpr std::string_view initializer_prefix = "initializer/";
constexpr std::string_view optimizer_prefix = "optimizer/";
constexpr std::string_view carried_prefix = "carried/";
constexpr const char* steps_name = "steps_done";
constexpr const char* rate_name = "rate_multiplier";

/// A copy in the type that the file has.
Tensor exported(const std::string& name, const TrainedModel& model, const TrainingVariables& variables) {
  return variables.initializers.at(name).on(nullptr).converted(model.stored().at(name)->type.dtype()).clone();
}

/// Those that this replica holds.
Tensors exported_initializers(const TrainingSetup& setup, const TrainingVariables& variables) {
  Tensors own;
  for (const auto& [name, value] : setup.model.stored()) {
    if (!setup.layout.holds(name, setup.layout.replicas.rank())) continue;
    own[name] = variables.initializers.contains(name) ? exported(name, setup.model, variables) : value->type;
  }
  return own;
}

/// A copy for the variable of that name.
Tensor checked(const std::string& name, const Tensor& given, const TrainedModel& model) {
  const auto found = model.stored().find(name);
  if (found == model.stored().end()) {
    std::vector<std::string> names;
    for (const auto& [known, group] : model.weights()) names.push_back(known);
    fail("the model has no weight '", name, "'", suggest(name, names));
  }
  const Tensor& stored = found->second->type;
  const DType dtype =
      halves.contains(stored.dtype()) && model.weights().contains(name) ? DType::float32 : stored.dtype();
  require(given.has_shape() && given.shape() == stored.shape(), "'", name, "' is ", given, ", but ",
          Tensor::of_type(dtype, stored.dims()), " is expected");
  return within([&] { return "'" + name + "'"; }, [&] { return given.converted(dtype).clone(); });
}

/// Returns whether any of them was no variable before.
bool assign(Tensors values, TrainingVariables& variables) {
  const size_t known = variables.initializers.size();
  for (auto& [name, tensor] : values) variables.initializers[name] = std::move(tensor);
  return variables.initializers.size() > known;
}

/// A tie's copy sets its table. Returns the copies that were given other elements than their tables.
std::vector<Tie> resolve_ties(Tensors& given, const std::vector<Tie>& ties) {
  std::vector<Tie> broken;
  for (const Tie& tie : ties) {
    const auto copy = given.find(tie.copy);
    if (copy == given.end() || copy->second.rank() != 2 || !copy->second.has_shape()) continue;
    const Tensor implied = tie.copy_of(copy->second);
    const Tensor& table = given.try_emplace(tie.table, implied).first->second;
    if (table.dtype() == implied.dtype() && table.shape() == implied.shape() &&
        std::memcmp(table.raw(), implied.raw(), table.bytes()) == 0) {
      given.erase(copy);
    } else {
      broken.push_back(tie);
    }
  }
  return broken;
}

/// The entries with that prefix, without it.
Tensors take_section(Tensors& state, std::string_view prefix) {
  Tensors section;
  for (auto entry = state.lower_bound(prefix); entry != state.end() && entry->first.starts_with(prefix);) {
    section[entry->first.substr(prefix.size())] = entry->second;
    entry = state.erase(entry);
  }
  return section;
}

double read_counter(const Tensors& counters, const char* name) {
  constexpr double largest = 0x1p53;
  require(counters.contains(name), "the saved state lacks its counters");
  const double number = scalar_of(counters.at(name));
  require(number >= 0 && number <= largest, "the saved state's ", name, " is ", number, ", which is out of range");
  return number;
}

/// Returns whether all are saved. One that a pattern matches by an alias may be absent, because a release that did not
/// know the alias left it frozen.
bool check_weights(const Tensors& saved, const TrainedModel& model) {
  std::vector<std::string> absent;
  for (const WeightInfo& info : model.infos()) {
    const std::string& name = info.value.name;
    if (!model.weights().contains(name) || saved.contains(name)) continue;
    require(model.chosen_by_alias().contains(name), "the saved state lacks the weight '", name, "'");
    absent.push_back(name);
  }
  if (!absent.empty()) log::warning("the saved state did not train these, which train from now on: " + join(absent));
  return absent.empty();
}

void check_carried(Tensors& values, const std::vector<Carried>& carried) {
  for (auto& [name, value] : values) {
    const auto found = std::ranges::find(carried, name, [](const Carried& one) { return one.input.name; });
    require(found != carried.end(), "the saved state carries '", name, "', which the key `state` does not list");
    found->check(value);
    value = value.clone();
  }
}

/// The copy starts as the table now is. Each of the two trains if `trained` has it.
void untie(const Tie& tie, const Tensors& trained, TrainedModel& model, TrainingVariables& variables) {
  model.untie(tie.copy, trained);
  const auto held = variables.initializers.find(tie.table);
  const Tensor table =
      held != variables.initializers.end() ? held->second.on(nullptr) : model.stored().at(tie.table)->type;
  variables.initializers[tie.table] = checked(tie.table, table, model);
  variables.initializers[tie.copy] = checked(tie.copy, tie.copy_of(table), model);
  variables.restored = false;  // the optimizer has no state for the copy yet
}

/// Copies that have trained apart from their tables go on apart.
void untie_saved_copies(const Tensors& initializers, TrainingSetup& setup, TrainingVariables& variables) {
  if (setup.model.ties().empty()) return;
  Replicas::Texts saved;
  for (const auto& [name, tensor] : initializers) saved[name];
  Tensors trained;
  for (const auto& [name, nothing] : setup.layout.replicas.broadcast(saved)) trained[name];
  for (const Tie& tie : std::vector(setup.model.ties())) {
    if (trained.contains(tie.copy)) untie(tie, trained, setup.model, variables);
  }
}

}  // namespace

Tensors TrainingSession::weights() const {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  const TrainingSetup& setup = state_->setup;
  Tensors copies;
  for (const auto& [name, group] : setup.model.weights()) copies[name] = exported(name, setup.model, state_->variables);
  return setup.layout.collect_everywhere(copies);
}

void TrainingSession::set_weights(const Tensors& weights) {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  TrainingSetup& setup = state_->setup;
  Tensors given = weights;
  for (const Tie& tie : resolve_ties(given, setup.model.ties())) {
    untie(tie, setup.model.weights().contains(tie.table) ? given : Tensors(), setup.model, state_->variables);
    state_->programs.clear();
  }
  Tensors own = setup.layout.cut(given, Layout::Kind::initializers, replicas().rank());
  for (auto& [name, tensor] : own) tensor = checked(name, tensor, setup.model);
  if (assign(std::move(own), state_->variables)) state_->programs.clear();
}

Tensors TrainingSession::state() const {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  const State& s = *state_;
  const Tensors initializers = s.setup.layout.collect(s.variables.initializers, Layout::Kind::initializers);
  const Tensors optimizer = s.setup.layout.collect(s.variables.optimizer, Layout::Kind::optimizer);
  if (!replicas().leads()) return {};
  Tensors all = {{steps_name, Tensor(Shape(), Ints{s.progress.steps_done})},
                 {rate_name, Tensor(Shape(), std::vector{s.progress.rate_multiplier})}};
  for (const auto& [name, tensor] : initializers) all[text(initializer_prefix, name)] = tensor;
  for (const auto& [name, tensor] : optimizer) all[text(optimizer_prefix, name)] = tensor;
  for (const auto& [name, tensor] : s.training_values.values) all[text(carried_prefix, name)] = tensor;
  return all;
}

void TrainingSession::set_state(const Tensors& state) {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  State& s = *state_;
  Tensors counters = state;
  Tensors initializers = take_section(counters, initializer_prefix);
  Tensors optimizer = take_section(counters, optimizer_prefix);
  Tensors carried = take_section(counters, carried_prefix);
  for (const auto& [name, tensor] : counters) {
    require(name == steps_name || name == rate_name, "the saved state has the unknown entry '", name, "'");
  }
  counters = replicas().broadcast(counters);
  s.programs.clear();
  untie_saved_copies(initializers, s.setup, s.variables);
  initializers = s.setup.layout.distribute(initializers, Layout::Kind::initializers);
  optimizer = s.setup.layout.distribute(optimizer, Layout::Kind::optimizer);
  for (auto& [name, tensor] : initializers) tensor = checked(name, tensor, s.setup.model);
  for (auto& [name, tensor] : optimizer) tensor = tensor.clone();
  const bool has_all_weights = check_weights(initializers, s.setup.model);
  check_carried(carried, s.setup.model.interface().carried);
  const auto steps_done = static_cast<int64_t>(read_counter(counters, steps_name));

  s.progress.rate_multiplier = read_counter(counters, rate_name);
  s.progress.steps_done = steps_done;
  assign(std::move(initializers), s.variables);
  s.variables.optimizer = std::move(optimizer);
  s.variables.restored = steps_done > 0 && has_all_weights;
  s.training_values.values = std::move(carried);
  s.forget_accumulated();
}

Model TrainingSession::model() const {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  const TrainingSetup& setup = state_->setup;
  return setup.model.with(setup.layout.collect_everywhere(exported_initializers(setup, state_->variables)));
}

void TrainingSession::save(const std::filesystem::path& file) const {
  const MappingScope outside = outside_of(state_->setup.context.limit);
  const TrainingSetup& setup = state_->setup;
  const Tensors whole =
      setup.layout.collect(exported_initializers(setup, state_->variables), Layout::Kind::initializers);
  if (replicas().leads()) setup.model.with(whole).save(file);
}

}  // namespace tenon
