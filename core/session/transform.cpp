// Models made from models: the gradient graph, and the standard form.
#include "core/compile/differentiate.hpp"
#include "core/replicas/groups.hpp"
#include "core/session/compilation.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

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
    lower();
    for (const ir::Output& output : source.outputs)
      graph->add_output(output.name, emitter.resolve(output.value, bindings));
  }

  Model finish() {
    Model made = to_model(model_.ir());
    for (const auto& [initializer, value] : weights_) {
      value->type = initializer->type;
      graph->initializers.push_back(value);
    }
    return made;
  }

 private:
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
};

void refuse_repeats(const std::vector<std::string>& names, const char* option) {
  require(!names.empty(), option, " names no value");
  std::set<std::string> seen;
  for (const std::string& name : names) require(seen.insert(name).second, option, " lists '", name, "' twice");
}

}  // namespace

Model grad(const Model& model, const std::vector<std::string>& of, const std::vector<std::string>& wrt,
           const SessionOptions& options) {
  refuse_repeats(of, "of");
  refuse_repeats(wrt, "wrt");
  Resaved lowered(model, options, Context::Goal::save, {wrt.begin(), wrt.end()});
  const auto float_value = [&](const std::string& name, const char* option) {
    ir::Value* value = lowered.find(name, option);
    require(floats.contains(value->type.dtype()), "'", name, "' has the type ", value->type.dtype(),
            ", and only floats have a gradient");
    require(!lowered.has_source(name + ".grad"), "the model already has a value named '", name, ".grad'");
    return value;
  };
  Values xs;
  for (const std::string& name : wrt) {
    require(lowered.find_source(name, "wrt").producer == nullptr, "wrt '", name,
            "' is computed, but must be an input or an initializer");
    xs.push_back(float_value(name, "wrt"));
  }
  Values ys;
  Values y_gradients;
  for (const std::string& name : of) {
    ys.push_back(float_value(name, "of"));
    ValueInfo info = describe_value(lowered.source, name, ys.back()->type);
    y_gradients.push_back(lowered.emitter.input(name + ".grad", info.type));
    const ir::Declaration* declared = lowered.source.declaration(name);
    if (declared != nullptr && info.type.rank() < 0 && is_compatible(declared->type, info.type))
      info = {name, declared->type, declared->symbols};
    lowered.graph->declarations[name + ".grad"] = {info.type, info.symbols};
  }
  const Values x_gradients = differentiate(lowered.emitter, ys, y_gradients, xs);
  const std::set<std::string> outputs(of.begin(), of.end());
  for (size_t i = 0; i < xs.size(); ++i) {
    const std::string name = wrt[i] + ".grad";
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
    if (!node.domain.empty()) left.insert(describe(node));
  });
  require(left.empty(), "these have no form in standard ONNX:\n  ", join(left, "\n  "));
  return made;
}

}  // namespace tenon
