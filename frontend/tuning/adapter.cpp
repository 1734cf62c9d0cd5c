#include "frontend/tuning/adapter.hpp"

#include <cmath>
#include <set>

#include "frontend/data/formats.hpp"
#include "frontend/data/json.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon::tuning {
namespace {

namespace fs = std::filesystem;

// A key is the prefix, the module, and a suffix.
const std::string key_prefix = "base_model.model.";
const std::string a_suffix = ".lora_A.weight";
const std::string b_suffix = ".lora_B.weight";

constexpr size_t most_config_bytes = size_t{16} << 20;

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

/// Whether a key that is set makes the adapter add something else than scale B A. PEFT gains such variants with each
/// release, and names them `use_...` or `..._config`, so of those only the ones known to be harmless pass.
bool is_variant(std::string_view key) {
  if (key.starts_with("use_")) return key != "use_rslora";
  if (key.ends_with("_config")) {
    return !is_among(key, {"eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
                           "velora_config", "megatron_config", "runtime_config"});
  }
  return is_among(key, {"lora_bias", "layer_replication", "target_parameters", "trainable_token_indices",
                        "alora_invocation_tokens"});
}

void refuse_variants(const Setting& config) {
  const Setting& type = config["peft_type"];
  if (type && lowercase(type.as_string()) != "lora") type.refuse("is " + type.text + ", but only LORA is supported");
  for (const Setting& given : config.entries()) {
    if (is_variant(given.key) && (!given.items.empty() || given.text == "true")) given.refuse("is not supported");
  }
  const Setting& start = config["init_lora_weights"];
  if (start && !is_among(lowercase(start.text), {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}))
    start.refuse("is " + start.text + ", which may have changed the base; have PEFT convert the adapter to plain LoRA");
}

/// PEFT takes the keys for regular expressions, but writes plain names, perhaps after a ^.
bool names_module(const Setting& entry, const std::string& module) {
  return entry.key.starts_with('^') ? module == entry.key.substr(1) : ends_in_modules(module, entry.key);
}

void read_scales(const Setting& config, Adapter& adapter) {
  if (!config["lora_alpha"]) config.refuse("the key 'lora_alpha' is missing");
  const std::vector<Setting>& exceptions = config["alpha_pattern"].entries();
  for (const Setting& entry : exceptions) {
    if (entry.key.find_first_of("\\*+?[(|$") != std::string::npos)
      entry.refuse("is a regular expression; list the modules");
  }
  const bool is_stabilized = config["use_rslora"] && config["use_rslora"].as_boolean();
  for (auto& entry : adapter.modules) {
    const auto own =
        std::ranges::find_if(exceptions, [&](const Setting& each) { return names_module(each, entry.first); });
    const double alpha = (own != exceptions.end() ? *own : config["lora_alpha"]).as_real();
    const auto rank = static_cast<double>(entry.second.rank());
    entry.second.scale = alpha / (is_stabilized ? std::sqrt(rank) : rank);
  }
}

void read_matrices(const Safetensors& file, Adapter& adapter) {
  for (const auto& [key, problem] : file.unsupported) fail("'", key, "' cannot be read, for ", problem);
  for (const auto& [key, stored] : file.arrays) {
    require(floats.contains(stored.dtype()), "'", key, "' is ", stored, ", but floats are expected");
    std::string name = key.starts_with(key_prefix) ? key.substr(key_prefix.size()) : key;
    const Tensor tensor = stored.converted(DType::float32).clone();
    if (name.ends_with(a_suffix) || name.ends_with(b_suffix)) {
      LowRank& module = adapter.modules[name.substr(0, name.size() - a_suffix.size())];
      (name.ends_with(a_suffix) ? module.a : module.b) = tensor;
      continue;
    }
    require(name.find(".lora_") == std::string::npos, "'", key,
            "' is not supported; only linear layers can be adapted");
    constexpr std::string_view wrapper = ".base_layer";
    if (const size_t at = name.find(wrapper); at != std::string::npos) name.erase(at, wrapper.size());
    adapter.others[name] = tensor;
  }
  require(!adapter.modules.empty(), "it has no key that ends in ", a_suffix);
  for (const auto& [name, module] : adapter.modules) {
    require(module.a.rank() == 2 && module.b.rank() == 2 && module.rank() > 0 && module.rank() == module.b.shape()[1],
            "'", name, "' needs a lora_A of [rank, inputs] and a lora_B of [outputs, rank], but has ", module.a,
            " and ", module.b);
  }
}

/// The scale was stored as float32, and whoever chose alpha wrote few digits.
Json alpha_of(const LowRank& module) {
  const double alpha = module.scale * static_cast<double>(module.rank());
  return std::abs(alpha - std::round(alpha)) < 1e-6 * alpha ? Json(std::llround(alpha)) : Json(alpha);
}

}  // namespace

Adapter read_adapter(const fs::path& folder) {
  const MappedFile json(folder / adapter_config_file);
  const MappedFile weights(folder / adapter_weights_file);
  const auto in_file = [&](const char* name, auto read) { within([&] { return (folder / name).string(); }, read); };
  Adapter adapter;
  Setting config;
  in_file(adapter_config_file, [&] {
    require(json.bytes.size() <= most_config_bytes, "it is over the limit of ", most_config_bytes, " bytes");
    config = parse_json(json.bytes);
    refuse_variants(config);
  });
  in_file(adapter_weights_file, [&] { read_matrices(parse_safetensors({weights.bytes, weights.owner}), adapter); });
  in_file(adapter_config_file, [&] {
    read_scales(config, adapter);
    if (config["lora_dropout"]) adapter.dropout = config["lora_dropout"].as_real();
    for (const Setting& module : config["modules_to_save"].as_list()) adapter.trained.push_back(module.as_string());
  });
  return adapter;
}

void write_adapter(const fs::path& folder, const Adapter& adapter) {
  const LowRank& usual = adapter.modules.begin()->second;
  Safetensors weights{.metadata = {{"format", "pt"}}};
  Names targets;
  Json::Members ranks;
  Json::Members alphas;
  for (const auto& [name, module] : adapter.modules) {
    weights.arrays[text(key_prefix, name, a_suffix)] = module.a;
    weights.arrays[text(key_prefix, name, b_suffix)] = module.b;
    targets.push_back(name);
    if (module.rank() != usual.rank()) ranks.emplace_back(name, module.rank());
    if (to_text(alpha_of(module)) != to_text(alpha_of(usual))) alphas.emplace_back(name, alpha_of(module));
  }
  for (const auto& [name, parameter] : adapter.others) weights.arrays[key_prefix + name] = parameter;
  const Json config =
      Json::object({{"peft_type", "LORA"},
                    {"r", usual.rank()},
                    {"lora_alpha", alpha_of(usual)},
                    {"lora_dropout", Setting(text(adapter.dropout)).as_real()},
                    {"target_modules", Json::array(targets)},
                    {"rank_pattern", Json::object(ranks)},
                    {"alpha_pattern", Json::object(alphas)},
                    {"modules_to_save", adapter.trained.empty() ? Json() : Json::array(adapter.trained)}});
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  write_safetensors(folder / adapter_weights_file, weights);
  write_atomically(folder / adapter_config_file, to_text(config) + "\n");
}

}  // namespace tenon::tuning
