#include "core/train/recipe.hpp"

#include <cmath>

#include "core/session/compilation.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

const OpEntry& find_role(const Registry& registry, const char* family, const Setting& type) {
  const std::string prefix = text(family, ":");
  const OpEntry* op = registry.role(prefix + lowercase(type.as_string()));
  if (op != nullptr) return *op;
  type.refuse(text("no pack offers the ", family, " '", type.text, "'", suggest(type.text, registry.roles(prefix))));
}

/// Adds the keys of `given` that are the op's attributes to `attributes`, in place of any of the same name.
void read_attributes(const OpEntry& op, const Setting& given, std::vector<ir::Attribute>& attributes) {
  for (const AttributeSchema& schema : op.attributes) {
    const Setting& setting = given[schema.value.name];
    if (!setting) continue;
    std::erase_if(attributes, [&](const ir::Attribute& earlier) { return earlier.name == schema.value.name; });
    attributes.push_back(to_attribute(setting, schema));
  }
}

std::vector<std::string> keys_of(const OpEntry& op, std::vector<std::string> keys) {
  for (const AttributeSchema& schema : op.attributes) keys.push_back(schema.value.name);
  return keys;
}

std::vector<std::string> keys_of_measure(const OpEntry& op, std::vector<std::string> keys) {
  for (const Parameter& input : op.inputs) keys.push_back(input.name);
  return keys_of(op, std::move(keys));
}

/// If the term's op has a key `factor`, that is the op's own.
double read_factor(const OpEntry* op, const Setting& term) {
  const Setting& factor = term["factor"];
  if (!factor || (op != nullptr && std::ranges::count(keys_of_measure(*op, {}), "factor") > 0)) return 1;
  if (!std::isfinite(factor.as_real())) factor.refuse("must be finite");
  return factor.as_real();
}

Measure read_measure(const OpEntry& op, std::string name, const Setting& loss) {
  Measure measure{std::move(name), &op};
  for (const Parameter& input : op.inputs) {
    if (!loss[input.name] && !input.has(TENON_PARAM_OPTIONAL)) {
      loss.refuse(text("the key '", input.name, "' is missing; the ", measure.name, " needs it"));
    }
    measure.operands.push_back(loss[input.name] ? loss[input.name].as_string() : "");
  }
  read_attributes(op, loss, measure.attributes);
  return measure;
}

Measure read_loss(const Setting& loss, const Registry& registry) {
  if (!loss["type"]) {
    if (loss["target"]) loss.refuse("the key 'type' is missing; a loss with a target needs it");
    loss.allow_only({"type", "output", "factor"});
    if (!loss["output"]) loss.refuse("give a 'type', or an 'output' that the model computes as its loss");
    return {"loss", nullptr, {loss["output"].as_string()}};
  }
  const OpEntry& op = find_role(registry, "loss", loss["type"]);
  loss.allow_only(keys_of_measure(op, {"type", "factor"}));
  return read_measure(op, "loss", loss);
}

/// One setting, or those of a list.
std::vector<Setting> one_or_more(const Setting& given) {
  return given.kind == Setting::Kind::map ? std::vector{given} : given.as_list();
}

/// The metric's keys, and those that it lacks from the first term with its output, whose type becomes its `loss`.
Setting with_keys_of_loss(Setting metric, const std::vector<Setting>& terms) {
  const auto term = std::ranges::find_if(terms, [&](const Setting& each) {
    return each["type"] && (!metric["output"] || each["output"].text == metric["output"].text);
  });
  for (Setting entry : term != terms.end() ? term->entries() : std::vector<Setting>()) {
    if (entry.key == "type") {
      entry.key = "loss";
      entry.text = lowercase(entry.text);
    }
    if (!metric[entry.key]) metric.items.push_back(std::move(entry));
  }
  return metric;
}

Measure read_metric(const Setting& given, const std::vector<Setting>& terms, const Registry& registry) {
  Setting own = given.kind == Setting::Kind::scalar ? Setting::map({{"type", given}}) : given;
  own.where = given.where;
  if (!own["type"]) own.refuse("the key 'type' is missing");
  const std::string type = lowercase(own["type"].as_string());
  const OpEntry& op = find_role(registry, "metric", own["type"]);
  own.allow_only(keys_of_measure(op, {"type", "name"}));
  const Setting all = with_keys_of_loss(own, terms);
  Measure metric = read_measure(op, own["name"] ? lowercase(own["name"].as_string()) : type, all);
  metric.lower_is_better = registry.role("minimized_metric:" + type) == &op;
  metric.result_op = registry.role("metric_of_rows:" + type);
  metric.joins_rows = metric.result_op != nullptr;
  if (!metric.joins_rows) metric.result_op = registry.role("metric_of_sums:" + type);
  if (metric.result_op != nullptr) read_attributes(*metric.result_op, all, metric.result_attributes);
  return metric;
}

WeightGroup read_group(const OpEntry& op, const Setting& given, WeightGroup group) {
  read_attributes(op, given, group.attributes);
  if (given["lr"]) group.rate = given["lr"].as_real();
  if (group.rate < 0) given["lr"].refuse(text("the rate is ", group.rate, ", but must not be negative"));
  return group;
}

}  // namespace

Recipe::Recipe(const TrainingOptions& options, const Registry& registry) {
  const std::vector<Setting> terms = one_or_more(options.loss);
  require(!terms.empty(), "train.loss is missing");
  for (const Setting& term : terms) {
    losses.push_back(read_loss(term, registry));
    losses.back().factor = read_factor(losses.back().op, term);
  }
  for (const Setting& given : one_or_more(options.metrics)) {
    Measure metric = read_metric(given, terms, registry);
    const auto namesake = std::ranges::find(metrics, metric.name, &Measure::name);
    if (namesake != metrics.end() && given.kind == Setting::Kind::scalar && namesake->operands == metric.operands)
      continue;
    if (namesake != metrics.end() || metric.name == "loss")
      given.refuse("the name '" + metric.name + "' is taken; give this metric another 'name'");
    metrics.push_back(std::move(metric));
  }
  if (options.accumulate_by) {
    const Setting& given = options.accumulate_by;
    const std::string unit = lowercase(given.as_string());
    accumulates_by_targets = unit == "targets";
    if (!accumulates_by_targets && unit != "batches")
      given.refuse("'" + given.text + "' is not known" + suggest(unit, {"batches", "targets"}));
    if (accumulates_by_targets && std::ranges::count(losses, nullptr, &Measure::op) > 0)
      given.refuse("a loss that the model computes does not tell its number of targets; give the loss a 'type'");
  }
  if (options.clip_grad_norm) {
    clip_norm = options.clip_grad_norm.as_real();
    if (*clip_norm <= 0) options.clip_grad_norm.refuse(text("the limit is ", *clip_norm, ", but must be positive"));
  }

  if (!options.optimizer) return;  // such a session evaluates, and gives gradients
  shards_optimizer = options.shard_optimizer && options.shard_optimizer.as_boolean();
  read_optimizer(options.optimizer, registry);
}

std::vector<Measure> Recipe::measures() const {
  std::vector<Measure> all = losses;
  all.insert(all.end(), metrics.begin(), metrics.end());
  return all;
}

std::vector<std::string> Recipe::operands(bool of_metrics_too) const {
  std::vector<std::string> names;
  const auto add = [&](const Measure& measure) {
    for (const std::string& name : measure.operands) {
      if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
    }
  };
  std::ranges::for_each(losses, add);
  if (of_metrics_too) std::ranges::for_each(metrics, add);
  return names;
}

void Recipe::read_optimizer(const Setting& settings, const Registry& registry) {
  if (!settings["type"]) settings.refuse("the key 'type' is missing");
  optimizer = &find_role(registry, "optimizer", settings["type"]);
  settings.allow_only(keys_of(*optimizer, {"type", "lr", "groups"}));
  if (shards_optimizer && registry.role("sharded_optimizer:" + lowercase(settings["type"].text)) != optimizer) {
    settings["type"].refuse("the optimizer '" + settings["type"].text +
                            "' cannot update a shard of a weight, as train.shard_optimizer asks");
  }
  const AttributeSchema* rate = optimizer->attribute("lr");
  const bool has_default = rate != nullptr && !rate->value.floats.empty();
  if (!has_default && !settings["lr"]) settings.refuse("the key 'lr' is missing");
  groups = {read_group(*optimizer, settings, {{}, {}, has_default ? rate->value.floats[0] : 0})};
  for (const Setting& entry : settings["groups"].entries()) {
    entry.allow_only(keys_of(*optimizer, {"lr"}));
    groups.push_back(read_group(*optimizer, entry, {entry, groups[0].attributes, groups[0].rate}));
  }
}

bool Recipe::differs_only_in_rates(const Recipe& other) const {
  const auto without_rate = [](const WeightGroup& group) {
    std::vector<ir::Attribute> attributes = group.attributes;
    std::erase_if(attributes, [](const ir::Attribute& attribute) { return attribute.name == "lr"; });
    return std::pair(group.pattern.key, attributes);
  };
  return optimizer == other.optimizer && std::ranges::equal(groups, other.groups, {}, without_rate, without_rate);
}

}  // namespace tenon
