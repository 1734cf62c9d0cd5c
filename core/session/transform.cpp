// Models made from models: the gradient graph, and the standard form.
#include "core/compile/differentiate.hpp"
#include "core/packs/schema.hpp"
#include "core/replicas/groups.hpp"
#include "core/session/compilation.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

void require_float(const std::string& name, const Tensor& type) {
  require(floats.contains(type.dtype()), "'", name, "' has the type ", type.dtype(),
          ", and only floats have a gradient");
}

/// Lowers a model so that it can be saved again. Its float initializers stay weights: no rule sees their values,
/// unless they have one element and are not among `wanted`. Integer ones are settings, and become constants.
class Resaved : public Compilation {
 public:
  Resaved(const Model& model, const SessionOptions& options, Context::Goal goal,
          const std::set<std::string>& wanted = {})
      : Compilation(*model.ir().graph, make_context(options)), model_(model) {
    refuse_groups(model.ir());
    context.goal = goal;
    context.mixed_precision = false;
    const std::set<const ir::Value*> listed(source.inputs.begin(), source.inputs.end());
    for (const ir::Value* initializer : source.initializers) {
      const bool is_wanted = wanted.contains(initializer->name);
      const bool is_weight = initializer->type.count() > 1 && !is_setting(*initializer);
      if (!floats.contains(initializer->type.dtype()) || !(is_wanted || is_weight || listed.contains(initializer)))
        continue;
      weights_.emplace_back(initializer, add_variable(initializer->name, initializer->type));
      if (!listed.contains(initializer)) graph->inputs.pop_back();
    }
    for (const std::string& name : wanted) {
      const ir::Value& value = find_source(name, "wrt");
      if (value.producer != nullptr) probes_[&value];
    }
    lower([&](const ir::Value& value, ir::Value* lowered) { return probed(value, lowered); });
    add_source_outputs();
  }

  /// The input of the graph whose gradient is that of a value in `wanted`.
  ir::Value* stand_in(const std::string& name) {
    const auto probe = probes_.find(&find_source(name, "wrt"));
    return probe != probes_.end() ? probe->second.offset : find(name, "wrt");
  }

  Model finish() {
    for (const auto& [source_value, probe] : probes_) {
      graph->replace(probe.sum, probe.value);
      graph->replace(probe.offset, probe.value);
      std::erase(graph->inputs, probe.offset);
    }
    Model made = to_model(model_.ir());
    for (const auto& [initializer, value] : weights_) {
      value->type = initializer->type;
      graph->initializers.push_back(value);
    }
    return made;
  }

 private:
  /// Lowering merges equal values and folds constant ones. So that a computed value has a gradient of its own, its
  /// readers get sum = value + offset until finish(), where the offset is an input.
  struct Probe {
    ir::Value* value;
    ir::Value* offset;
    ir::Value* sum;
  };

  ir::Value* probed(const ir::Value& source_value, ir::Value* value) {
    const auto probe = probes_.find(&source_value);
    if (probe == probes_.end()) return value;
    require_float(source_value.name, value->type);
    require(!value->type.is_sequence(), "wrt '", source_value.name, "' is a computed sequence, but must be a tensor");
    ir::Value* offset = emitter.input("", value->type);
    probe->second = {value, offset, emitter.emit_role("add", {value, offset})};
    return probe->second.sum;
  }

  /// Whether an op reads it as a setting, such as a scale to resize by.
  bool is_setting(const ir::Value& initializer) const {
    return std::any_of(initializer.uses.begin(), initializer.uses.end(), [&](const ir::Use& use) {
      const auto [user, i] = use;
      const OpEntry* op = context.registry->find(user->domain, user->op_type, user->opset);
      return op != nullptr && i < std::min(user->input_count, op->inputs.size()) &&
             op->inputs[i].has(TENON_PARAM_SETTING);
    });
  }

  const Model& model_;
  std::vector<std::pair<const ir::Value*, ir::Value*>> weights_;
  std::map<const ir::Value*, Probe> probes_;
};

void refuse_repeats(const std::vector<std::string>& names, const char* option) {
  require(!names.empty(), option, " names no value");
  std::set<std::string> seen;
  for (const std::string& name : names) require(seen.insert(name).second, option, " lists '", name, "' twice");
}

/// "x.grad", or if the model has that, as a gradient graph does, the first free one of "x.grad2", "x.grad3" ...
std::string gradient_name(const Compilation& names, const std::string& value) {
  std::string name = value + ".grad";
  for (int number = 2; names.has_source(name); ++number) name = text(value, ".grad", number);
  return name;
}

}  // namespace

Model grad(const Model& model, const std::vector<std::string>& of, const std::vector<std::string>& wrt,
           const SessionOptions& options) {
  refuse_repeats(of, "of");
  refuse_repeats(wrt, "wrt");
  Resaved lowered(model, options, Context::Goal::save, {wrt.begin(), wrt.end()});
  Values xs;
  for (const std::string& name : wrt) {
    xs.push_back(lowered.stand_in(name));
    require_float(name, xs.back()->type);
  }
  Values ys;
  Values y_gradients;
  for (const std::string& name : of) {
    ys.push_back(lowered.find(name, "of"));
    require_float(name, ys.back()->type);
    ValueInfo info = describe_value(lowered.source, name, ys.back()->type);
    y_gradients.push_back(lowered.emitter.input(gradient_name(lowered, name), info.type));
    const ir::Declaration* declared = lowered.source.declaration(name);
    if (declared != nullptr && info.type.rank() < 0 && is_compatible(declared->type, info.type))
      info = {name, declared->type, declared->symbols};
    lowered.graph->declarations[y_gradients.back()->name] = {info.type, info.symbols};
  }
  const Values x_gradients = differentiate(lowered.emitter, ys, y_gradients, xs);
  const std::set<std::string> outputs(of.begin(), of.end());
  for (size_t i = 0; i < xs.size(); ++i) {
    const std::string name = gradient_name(lowered, wrt[i]);
    require(!outputs.contains(wrt[i]), "'", wrt[i], "' cannot be in both of and wrt");
    lowered.graph->add_output(name, x_gradients[i] != nullptr ? x_gradients[i] : zeros_like(lowered.emitter, xs[i]));
    const ValueInfo info = describe_value(lowered.source, wrt[i], xs[i]->type);
    lowered.graph->declarations[name] = {info.type, info.symbols};
  }
  return lowered.finish();
}

Model to_standard(const Model& model, const SessionOptions& options) {
  Resaved lowered(model, options, Context::Goal::save_standard);
  Model made = lowered.finish();
  std::set<std::string> left;
  made.ir().graph->visit([&](const ir::Node& node) {
    if (!is_standard(node.domain)) left.insert(describe(node));
  });
  require(left.empty(), "these have no form in standard ONNX:\n  ", join(left, "\n  "));
  return made;
}

}  // namespace tenon
