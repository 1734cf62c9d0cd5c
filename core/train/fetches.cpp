// The values and gradients that a caller wants from a pass, beside its own results.
#include "core/compile/differentiate.hpp"
#include "core/train/step_builder.hpp"

namespace tenon {

using ir::Value;

namespace {

constexpr const char* probed_name = "a probed value";

}  // namespace

void StepBuilder::find_fetched(const Names& names) {
  constexpr std::string_view suffix = ".grad";
  for (const std::string& name : names) {
    const bool is_gradient = context.training && name.ends_with(suffix) && !has_source(name);
    const std::string of = name.substr(0, name.size() - (is_gradient ? suffix.size() : 0));
    fetched_.push_back({name, &find_source(of, "fetch:"), is_gradient});
    if (is_gradient && !setup_.model.weights().contains(of)) probes_[fetched_.back().value->name];
  }
}

Value* StepBuilder::probe_if_asked(const Value& source_value, Value* value) {
  const auto probe = probes_.find(source_value.name);
  if (probe == probes_.end()) return value;
  require(floats.contains(value->type.dtype()) && !value->type.is_sequence(), "fetch: '", source_value.name, "' is ",
          value->type, ", and only tensors of floats have a gradient");
  Value* offset = emitter.input("", value->type);
  probe->second = {value, offset};
  return emitter.emit_role("add", {value, offset});
}

void StepBuilder::add_fetched_values() {
  for (const Fetched& one : fetched_) {
    if (!one.is_gradient) graph->add_output(fetched_name(one.name), emitter.resolve(one.value, bindings));
  }
  // As outputs, they outlast the rewrites that come before differentiating.
  for (const auto& [name, probe] : probes_) graph->add_output(probed_name, probe.value);
}

Values StepBuilder::probe_offsets() const {
  Values offsets;
  for (const auto& [name, probe] : probes_) offsets.push_back(probe.offset);
  return offsets;
}

void StepBuilder::add_fetched_gradients(const Values& gradients, Value* divisor) {
  Values xs = weights_;
  std::ranges::copy(probe_offsets(), std::back_inserter(xs));
  for (const Fetched& one : fetched_) {
    if (!one.is_gradient) continue;
    const std::string& name = one.value->name;
    const auto x = probes_.contains(name) ? std::ranges::find(xs, probes_.at(name).offset)
                                          : std::ranges::find(xs, name, &Value::name);
    Value* gradient = gradients[x - xs.begin()];
    if (gradient == nullptr) {
      gradient = zeros_like(emitter, *x);
    } else if (divisor != nullptr) {
      gradient = emitter.emit_role("divide", {gradient, emitter.cast(ir::current(divisor), gradient->type.dtype())});
    }
    graph->add_output(fetched_name(one.name), gradient);
  }
}

/// Each offset is zero, with the shape of its value. Rewrites may have merged the sums, so they stay.
void StepBuilder::close_probes() {
  for (const auto& [name, probe] : probes_) {
    graph->replace(probe.offset, zeros_like(emitter, ir::current(probe.value)));
    std::erase(graph->inputs, probe.offset);
  }
  std::erase_if(graph->outputs, [](const ir::Output& output) { return output.name == probed_name; });
}

}  // namespace tenon
