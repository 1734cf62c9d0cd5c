#include "tenon/session_file.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/settings/data_keys.hpp"
#include "frontend/settings/values.hpp"
#include "frontend/settings/yaml.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using namespace keys;

const Names top_keys = {"model",   "plugins",  "packs",     "device",       "fallback", "threads",
                        "seed",    "optimize", "precision", "replicas",     "data",     "train",
                        "options", "output",   "state",     "memory_limit", "adapter"};
const Names train_keys = {"loss",           "optimizer",       "schedule",       "epochs",        "steps",
                          "accumulate",     "clip_grad_norm",  "init",           "freeze",        "trainable",
                          "metrics",        "checkpoint",      "validate_every", "recompute",     "best",
                          "early_stopping", "shard_optimizer", "pipeline",       "accumulate_by", "stop_gradient",
                          "tie_weights",    "tensorboard",     "lora",           "head"};

// Far above any machine, and low enough that a slip of the finger does not exhaust the system's threads.
constexpr int64_t max_threads = 1024;
/// Gives settings that came from no file their key path as their place.
void label(Setting& setting, const std::string& path) {
  if (setting.where.empty()) setting.where = path.empty() ? "settings" : path;
  for (size_t i = 0; i < setting.items.size(); ++i) {
    Setting& item = setting.items[i];
    const bool in_list = setting.kind == Setting::Kind::list;
    label(item, in_list ? text(path, "[", i, "]") : path.empty() ? item.key : text(path, ".", item.key));
  }
}

/// Lets `key: value` stand for `key: {main_key: value}`.
Setting as_map(const Setting& setting, const std::string& main_key) {
  if (setting.kind != Setting::Kind::scalar) return setting;
  Setting map = Setting::map({{main_key, setting}});
  map.where = setting.where;
  return map;
}

/// "256MiB", "1.5 GB" or a number of bytes; 0 if absent.
int64_t read_bytes(const Setting& setting) {
  if (!setting) return 0;
  static const std::map<std::string, double> units = {{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                                      {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                                      {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::string given = lowercase(setting.as_string());
  double number = 0;
  const std::string rest = std::from_chars(given.data(), given.data() + given.size(), number).ptr;
  const auto unit = units.find(rest.starts_with(' ') ? rest.substr(1) : rest);
  const double bytes = unit != units.end() ? number * unit->second : 0;
  const bool is_size = bytes >= 1 && bytes < 0x1p62;
  if (!is_size) setting.refuse(text("is '", setting.text, "'; expected a size such as 512MiB or 2GiB"));
  return static_cast<int64_t>(bytes);
}

SessionOptions read_options(const Setting& tree) {
  SessionOptions options;
  for (const Setting& folder : tree["plugins"].as_list()) options.plugins.push_back(read_path(folder));
  if (tree["device"]) options.device = lowercase(tree["device"].as_string());
  options.allow_fallback = read_choice(tree["fallback"], {"warn", "error"}) == 0;
  int64_t threads = 0;
  read_count(tree["threads"], threads, 0, max_threads);
  options.threads = static_cast<int>(threads);
  if (tree["seed"]) options.seed = static_cast<uint64_t>(tree["seed"].as_integer());
  read_flag(tree["optimize"], options.optimize);
  options.pack_options = tree["options"];
  options.packs = tree["packs"];
  options.state = tree["state"];
  options.memory_limit = read_bytes(tree["memory_limit"]);
  options.mixed_precision = read_choice(tree["precision"], {"fp32", "bf16"}) != 0;
  return options;
}

Plateau read_plateau(const Setting& tree) {
  Plateau plateau;
  read_amount(tree["factor"], plateau.factor);
  if (plateau.factor >= 1) tree["factor"].refuse(text("is ", tree["factor"].text, "; expected less than 1"));
  read_count(tree["patience"], plateau.patience, 0);
  read_amount(tree["threshold"], plateau.threshold);
  read_count(tree["cooldown"], plateau.cooldown, 0);
  read_amount(tree["min_lr"], plateau.min_lr);
  return plateau;
}

Schedule read_schedule(const Setting& tree) {
  tree.allow_only(
      {"type", "warmup_steps", "step_size", "gamma", "factor", "patience", "threshold", "cooldown", "min_lr"});
  Schedule schedule;
  schedule.type =
      static_cast<Schedule::Type>(read_choice(tree["type"], {"constant", "linear", "cosine", "step", "plateau"}));
  read_count(tree["warmup_steps"], schedule.warmup_steps, 0);
  read_count(tree["step_size"], schedule.step_size);
  read_amount(tree["gamma"], schedule.gamma);
  if (schedule.type == Schedule::Type::step) {
    if (!tree["step_size"]) tree.refuse("the type 'step' needs step_size");
  } else {
    for (const char* key : {"step_size", "gamma"}) {
      if (tree[key]) tree[key].refuse("only the type 'step' takes this");
    }
  }
  for (const char* key : {"factor", "patience", "threshold", "cooldown", "min_lr"}) {
    if (tree[key] && schedule.type != Schedule::Type::plateau) tree[key].refuse("only the type 'plateau' takes this");
  }
  schedule.plateau = read_plateau(tree);
  return schedule;
}

Monitor read_monitor(const Setting& train) {
  const Setting best = as_map(train["best"], "metric");
  const Setting stopping = as_map(train["early_stopping"], "patience");
  best.allow_only({"metric", "mode"});
  stopping.allow_only({"patience", "min_delta"});
  if (!best && !stopping) return {};

  Names results = {"val_loss"};
  const Setting& metrics = train["metrics"];
  for (const Setting& given : metrics.kind == Setting::Kind::map ? std::vector{metrics} : metrics.as_list()) {
    const Setting metric = as_map(given, "type");
    results.push_back("val_" + lowercase((metric["name"] ? metric["name"] : metric["type"]).text));
  }
  Monitor monitor{results[read_choice(best["metric"], results)]};
  monitor.maximize = best["mode"] && read_choice(best["mode"], {"min", "max"}) == 1;
  monitor.follows_metric = !best["mode"];
  if (stopping && !stopping["patience"]) stopping.refuse("needs patience");
  read_count(stopping["patience"], monitor.patience);
  read_amount(stopping["min_delta"], monitor.min_delta);
  return monitor;
}

LoopOptions read_loop(const Setting& train) {
  LoopOptions loop{read_schedule(as_map(train["schedule"], "type"))};
  if (train["epochs"] && train["steps"]) train["steps"].refuse("epochs is given too; expected one of the two");
  read_count(train["epochs"], loop.epochs);
  read_count(train["steps"], loop.steps);
  read_count(train["accumulate"], loop.accumulate);
  read_count(train["validate_every"], loop.validate_every);
  train["checkpoint"].allow_only({"every", "keep"});
  read_count(train["checkpoint"]["every"], loop.checkpoint_every);
  read_count(train["checkpoint"]["keep"], loop.checkpoints_kept);
  loop.monitor = read_monitor(train);
  read_flag(train["tensorboard"], loop.tensorboard);
  return loop;
}

/// `origin` goes before the key path in the place of each setting that this makes.
void set(Setting& tree, const std::string& key_path, Setting value, const std::string& origin) {
  Setting* at = &tree;
  for (size_t first = 0, dot = 0; dot != std::string::npos; first = dot + 1) {
    dot = key_path.find('.', first);
    const std::string key = key_path.substr(first, dot - first);
    if (!*at) at->kind = Setting::Kind::map;
    require(at->kind == Setting::Kind::map, origin, key_path, ": ", at->key, " has no keys");
    // A new length replaces the old one in either unit.
    if (at->key == "train" && value && (key == "epochs" || key == "steps")) {
      std::erase_if(at->items, [](const Setting& entry) { return entry.key == "epochs" || entry.key == "steps"; });
    }
    Setting* entry = find_entry(*at, key);
    if (entry == nullptr) {
      entry = &at->items.emplace_back();
      entry->key = key;
      entry->where = origin + key_path.substr(0, dot);
    }
    at = entry;
  }
  value.key = at->key;
  value.where = origin + key_path;
  *at = std::move(value);
}

}  // namespace

double Schedule::factor(int64_t done, int64_t total) const {
  if (done < warmup_steps) return static_cast<double>(done) / warmup_steps;
  const int64_t since = done - warmup_steps;
  const double progress = std::min(1.0, static_cast<double>(since) / std::max<int64_t>(total - warmup_steps, 1));
  const int64_t decays = since / step_size;
  switch (type) {
    case Type::linear: return 1 - progress;
    case Type::cosine: return (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Type::step: return std::pow(gamma, decays);
    default: return 1;
  }
}

SessionFile::SessionFile(Setting tree) : settings(std::move(tree)) {
  label(settings, "");
  settings.allow_only(top_keys);
  const Setting& train = settings["train"];
  train.allow_only(train_keys);
  model = read_path(settings["model"]);
  adapter = read_path(settings["adapter"]);
  output = read_path(settings["output"]);
  options = read_options(settings);
  data = read_data(settings["data"]);
  loop = read_loop(train);
  training.loss = with_prompts_unscored(train["loss"], data);
  training.optimizer = as_map(train["optimizer"], "type");
  training.init = train["init"];
  training.freeze = train["freeze"];
  training.trainable = train["trainable"];
  training.metrics = train["metrics"];
  training.clip_grad_norm = train["clip_grad_norm"];
  training.recompute = train["recompute"];
  training.shard_optimizer = train["shard_optimizer"];
  training.pipeline = train["pipeline"];
  training.accumulate_by = train["accumulate_by"];
  training.stop_gradient = train["stop_gradient"];
  training.tie_weights = train["tie_weights"];
  training.head = train["head"];
  training.lora = train["lora"];
  if (Setting* from = find_entry(training.lora, "from"); from != nullptr && *from) from->text = read_path(*from);
  int64_t replicas = 1;
  read_count(settings["replicas"], replicas, 1, std::numeric_limits<int>::max());
  training.replicas = static_cast<int>(replicas);
}

SessionFile SessionFile::load(const fs::path& file, const std::vector<std::string>& overrides) {
  Setting tree = read_session_file(file);
  for (const std::string& assignment : overrides) set_assignment(tree, assignment);
  return SessionFile(std::move(tree));
}

Model SessionFile::load_model() const {
  if (model.empty()) settings.refuse("the key 'model' is missing");
  if (!adapter.empty()) settings["adapter"].refuse("the model must come from tenon::load_adapted_model()");
  return tenon::load_model(model, options);
}

bool is_session_file(const fs::path& file) { return contains({".yaml", ".yml"}, lowercase(file.extension().string())); }

Setting read_session_file(const fs::path& file) {
  Setting tree = parse_yaml(MappedFile(file).bytes, file.string());
  require(tree.kind == Setting::Kind::map, file.string(), tree ? " holds no keys" : " is empty",
          "; expected a session file, with lines such as 'model: model.onnx'");
  for (const char* key : {"model", "adapter", "plugins", "output"})
    anchor_paths(find_entry(tree, key), file.parent_path());
  if (Setting* data = find_entry(tree, "data")) anchor_data_paths(*data, file.parent_path());
  Setting* train = find_entry(tree, "train");
  if (Setting* lora = train != nullptr ? find_entry(*train, "lora") : nullptr)
    anchor_paths(find_entry(*lora, "from"), file.parent_path());
  if (!tree["output"]) set(tree, "output", ("runs" / file.stem()).string(), "");
  return tree;
}

void set_assignment(Setting& tree, std::string_view assignment, const std::string& origin) {
  const size_t equals = assignment.find('=');
  require(equals != std::string_view::npos && equals > 0, origin, " ", assignment, ": expected KEY.PATH=VALUE");
  const std::string key_path(assignment.substr(0, equals));
  const std::string_view written = assignment.substr(equals + 1);
  // Other text is taken as it stands, so that a path or a pattern needs no second pair of quotes.
  const bool is_yaml = written.empty() || written == "null" || written.find_first_of("[{\"'") == 0;
  set(tree, key_path, is_yaml ? parse_yaml(written, origin, key_path) : Setting(written), origin + ": ");
}

void set_keyword(Setting& tree, const std::string& name, Setting value) {
  if (name == "data.train") return set(tree, name, std::move(value), "");
  Names known;
  for (const auto& [section, keys] : {std::pair{"", &top_keys}, {"train.", &train_keys}, {"data.", &of_data()}}) {
    if (contains(*keys, name)) return set(tree, section + name, std::move(value), "");
    known.insert(known.end(), keys->begin(), keys->end());
  }
  fail("unknown keyword '", name, "'", suggest(name, known));
}

}  // namespace tenon
