#include "tenon/tuning.hpp"

#include <set>
#include <utility>

#include "frontend/tuning/lora.hpp"
#include "frontend/tuning/parameters.hpp"
#include "tenon/inspect.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace tuning {
namespace {

void append(Names& names, const Names& more) { names.insert(names.end(), more.begin(), more.end()); }

/// Replaces the linear layer of that module, if there is one, and takes its parameters out of `others`.
Edited with_saved_layer(const Network& network, const std::string& module, Tensors& others) {
  const std::vector<LinearLayer> layers = layers_of(module, find_linear_layers(network));
  if (layers.size() != 1 || layers[0].is_part()) return {network.model};
  const Tensor weight = others.extract(module + ".weight").mapped();
  const Tensor bias = others.contains(module + ".bias") ? others.extract(module + ".bias").mapped() : Tensor();
  const bool fits =
      weight.shape()[1] == layers[0].inputs && (!bias.has_value() || bias.shape() == Shape{weight.shape()[0]});
  require(fits, "the adapter's '", module, "' has the weight ", weight, ", but the model's has ", layers[0].inputs,
          " inputs");
  return with_layer_replaced(network, layers[0], weight, bias);
}

/// Sets the parameters that an adapter holds beside its matrices. A linear layer may have another size, and may be
/// quantized.
Edited with_saved_parameters(Model model, const Adapter& adapter, const SessionOptions& options) {
  if (adapter.others.empty()) return {model};
  const auto trains = [&](const std::string& name) {
    return std::ranges::any_of(adapter.trained, [&](const std::string& module) {
      return ("." + name).find("." + module + ".") != std::string::npos;
    });
  };
  Tensors others = adapter.others;
  Names weights;
  for (const auto& [name, given] : adapter.others) {
    if (!name.ends_with(".weight") || given.rank() != 2) continue;
    const Network network(model, options);
    const auto stored = network.initializers.find(name);
    if (stored != network.initializers.end() && stored->second.shape() == given.shape()) continue;
    const Edited edited = with_saved_layer(network, module_of_parameter(name), others);
    model = edited.model;
    if (trains(name)) append(weights, edited.weights);
  }
  const Network network(model, options);
  const std::vector<Parameter> parameters = find_parameters(network);
  ModelEditor editor(model);
  Tensors changed;
  for (const auto& [name, given] : others) {
    const auto parameter = std::ranges::find(parameters, name, &Parameter::name);
    require(parameter != parameters.end(), "the adapter's '", name, "' is no parameter of the model");
    const std::string& initializer = parameter->initializer;
    if (!changed.contains(initializer)) changed[initializer] = network.initializers.at(initializer).clone();
    parameter->put(given, changed[initializer]);
    editor.set_initializer(initializer, changed[initializer]);
    if (trains(name)) weights.push_back(initializer);
  }
  return {editor.finish(), weights};
}

Adapter read_starting_adapter(const Setting& lora) {
  for (const char* key : {"weights", "rank", "alpha"}) {
    if (lora[key]) lora[key].refuse("'from' is given too, and that adapter decides this");
  }
  return within([&] { return lora["from"].where; }, [&] { return read_adapter(lora["from"].as_string()); });
}

/// Drops the outputs that are a loss, if some input is then needed no more.
Model without_losses(const Model& model, const Names& losses) {
  if (losses.empty()) return model;
  ModelEditor editor(model);
  for (const std::string& loss : losses) editor.remove_output(loss);
  const Model smaller = editor.finish();
  return !output_names(smaller).empty() && inputs_of(smaller).size() < inputs_of(model).size() ? smaller : model;
}

}  // namespace
}  // namespace tuning

Model with_adapter(const Model& model, const std::filesystem::path& folder, const SessionOptions& options) {
  using namespace tuning;
  if (folder.empty()) return model;
  Adapter adapter = read_adapter(folder);
  adapter.dropout = 0;
  const auto apply = [&] {
    const Network base(with_saved_parameters(model, adapter, options).model, options);
    return merged({with_branches(base, adapter).model, options});
  };
  return within([&] { return folder.string(); }, apply);
}

Model load_adapted_model(const SessionFile& settings) {
  SessionFile plain = settings;
  plain.adapter.clear();
  return with_adapter(plain.load_model(), settings.adapter, settings.options);
}

Tuning::Tuning(Model base, const SessionOptions& options, TrainingOptions given)
    : model(std::move(base)), training(std::move(given)) {
  using namespace tuning;
  const Setting lora = std::exchange(training.lora, {});
  const Setting head = std::exchange(training.head, {});
  lora.allow_only({"weights", "rank", "alpha", "dropout", "from"});
  Names weights;
  const auto take = [&](const Edited& edited) {
    model = edited.model;
    append(weights, edited.weights);
  };
  const auto at_lora = [&](auto edit) { take(within([&] { return lora.where; }, edit)); };
  Adapter adapter = lora["from"] ? read_starting_adapter(lora) : Adapter();
  at_lora([&] { return with_saved_parameters(model, adapter, options); });
  if (head) take(with_new_head({model, options}, head, options.seed));
  if (!lora) return;

  const Network network(model, options);
  if (!lora["from"]) adapter = new_adapter(network, lora, weights, options.seed);
  if (lora["dropout"]) adapter.dropout = lora["dropout"].as_real();
  at_lora([&] { return with_branches(network, adapter); });
  // A frozen table needs no tie, through which its copy would have to be made again.
  if (!training.trainable && !training.tie_weights) training.tie_weights = false;
  std::vector<Setting> trainable = training.trainable.as_list();
  const Tensors stored = initializer_data(model);
  for (const std::string& name : weights) {
    if (stored.contains(name)) trainable.emplace_back(name);
  }
  training.trainable = Setting::list(std::move(trainable));
}

TrainingSession open_training(const Model& base, const SessionOptions& options, const TrainingOptions& training) {
  const Tuning tuning(base, options, training);
  return {tuning.model, options, tuning.training};
}

bool has_adapter(const TrainingSession& session) {
  return std::ranges::any_of(session.initializers(),
                             [](const WeightInfo& info) { return info.value.name.ends_with(tuning::scale_name); });
}

Model shipped_model(const TrainingSession& session, const SessionOptions& options) {
  const Model model = tuning::without_losses(session.model(), session.dispensable_losses());
  return has_adapter(session) ? tuning::merged({model, options}) : model;
}

void save_adapter(const TrainingSession& session, const std::filesystem::path& folder, const SessionOptions& options) {
  using namespace tuning;
  const Network network(session.model(), options);
  Adapter adapter = adapter_in(network.initializers);
  require(!adapter.modules.empty(), "the session has no adapter; give it the key `lora`");
  const std::vector<Parameter> parameters = find_parameters(network);
  std::set<std::string> modules;
  for (const WeightInfo& info : session.initializers()) {
    if (!info.trains || is_of_adapter(info.value.name)) continue;
    modules.insert(module_of_parameter(std::ranges::find(parameters, info.value.name, &Parameter::initializer)->name));
  }
  // PEFT replaces a module whole, and so wants its frozen parameters too.
  for (const Parameter& parameter : parameters) {
    if (modules.contains(module_of_parameter(parameter.name)) && !is_of_adapter(parameter.name))
      adapter.others[parameter.name] = parameter.taken_from(network.initializers.at(parameter.initializer));
  }
  adapter.trained = {modules.begin(), modules.end()};
  if (session.replicas().leads()) write_adapter(folder, adapter);
}

}  // namespace tenon
