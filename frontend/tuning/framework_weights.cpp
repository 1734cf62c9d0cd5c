// Weights by the framework's names and in its layouts.
#include <set>

#include "frontend/data/formats.hpp"
#include "frontend/tuning/parameters.hpp"
#include "tenon/inspect.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"
#include "tenon/tuning.hpp"

namespace tenon {
namespace {

std::set<std::string> those_that_train(const std::vector<WeightInfo>& infos) {
  std::set<std::string> names;
  for (const WeightInfo& info : infos) {
    if (info.trains) names.insert(info.value.name);
  }
  return names;
}

}  // namespace

Tensors framework_weights(const TrainingSession& session, const SessionOptions& options) {
  const std::set<std::string> trained = those_that_train(session.initializers());
  const tuning::Network network(session.model(), options);
  Tensors weights;
  for (const tuning::Parameter& parameter : find_parameters(network)) {
    if (trained.contains(parameter.initializer))
      weights[parameter.name] = parameter.taken_from(network.initializers.at(parameter.initializer)).clone();
  }
  return weights;
}

void set_framework_weights(TrainingSession& session, const Tensors& weights, const SessionOptions& options) {
  std::set<std::string> stored;
  for (const WeightInfo& info : session.initializers()) stored.insert(info.value.name);
  if (std::ranges::all_of(weights, [&](const auto& entry) { return stored.contains(entry.first); }))
    return session.set_weights(weights);

  const tuning::Network network(session.model(), options);
  Tensors converted = weights;
  for (const tuning::Parameter& parameter : find_parameters(network)) {
    if (parameter.name == parameter.initializer || !weights.contains(parameter.name)) continue;
    const Tensor& now = network.initializers.at(parameter.initializer);
    const auto [entry, is_new] = converted.try_emplace(parameter.initializer);
    if (is_new) entry->second = now.clone();
    if (weights.contains(parameter.initializer)) {
      const Tensor& first = weights.at(parameter.initializer);
      const Tensor& second = weights.at(parameter.name);
      require(first.dtype() == second.dtype() && bytes_of(first) == bytes_of(second), "'", parameter.name, "' and '",
              parameter.initializer, "' are one weight in the model, but are given different values");
    } else {
      parameter.put(weights.at(parameter.name), entry->second);
    }
    converted.erase(parameter.name);
  }
  session.set_weights(converted);
}

void save_framework_weights(const Model& model, const std::filesystem::path& file, const SessionOptions& options) {
  const std::set<std::string> weights = those_that_train(judge_weights(model, options, {.tie_weights = false}));
  const tuning::Network network(model, options);
  for (const NodeOutline& node : network.nodes) {
    const auto is_codes = [&](const std::string& input) {
      const auto found = network.initializers.find(input);
      return found != network.initializers.end() && found->second.rank() > 1 && size_of(found->second.dtype()) == 1 &&
             found->second.dtype() != DType::boolean;
    };
    const auto codes = std::ranges::find_if(node.inputs, is_codes);
    if (codes != node.inputs.end()) fail("'", *codes, "' is quantized, and the framework has no such parameter");
  }
  Safetensors content{.metadata = {{"format", "pt"}}};
  tuning::Names untraced;
  for (const tuning::Parameter& parameter : find_parameters(network)) {
    const bool is_weight = weights.contains(parameter.initializer);
    const bool is_of_module = parameter.is_traced && parameter.name.find('.') != std::string::npos;
    if (!is_weight && !is_of_module) continue;
    if (!parameter.is_traced) untraced.push_back(parameter.name);
    content.arrays[parameter.name] = parameter.taken_from(network.initializers.at(parameter.initializer));
  }
  if (!untraced.empty()) {
    log::warning(text(untraced.size(), " weights, such as '", untraced[0],
                      "', keep the file's names and layouts, since the exporter has fused or split their parameters"));
  }
  write_safetensors(file, content);
}

bool is_safetensors(const std::filesystem::path& file) {
  return lowercase(file.extension().string()) == ".safetensors";
}

}  // namespace tenon
