#include "core/compile/derived_shapes.hpp"

#include <utility>

#include "core/compile/fold.hpp"
#include "core/packs/host.hpp"

namespace tenon {
namespace {

bool is_small_tensor(const Tensor* type) {
  return type != nullptr && type->has_shape() && type->bytes() <= small_constant_bytes;
}

}  // namespace

DerivedShapes::DerivedShapes(const Context& context, const ir::Node& node, Lowering lowering)
    : constants_(node.input_count), lowering_(std::move(lowering)) {
  Context types_only{context.registry};
  types_only.goal = Context::Goal::save;
  types_only.training = context.training;
  types_only.options = context.options;
  context_ = std::make_shared<const Context>(std::move(types_only));
  for (size_t i = 0; i < node.input_count; ++i) {
    const ir::Value* input = node.inputs[i];
    if (input != nullptr && input->is_constant() && is_small_tensor(&input->type)) constants_[i] = input->type;
  }
}

void DerivedShapes::operator()(TenonCall& handle) const {
  auto& call = static_cast<Call&>(handle);
  const bool is_planned = call.runtime != nullptr;
  const auto is_open = [](const Tensor* type) { return type != nullptr && !type->is_sequence() && !type->has_shape(); };
  call.missed_value = is_planned && std::ranges::any_of(call.operands, is_open);
  if (call.missed_value || infer(call, constants_) || !is_planned) return;

  // The shapes depend on the elements of an input, such as a vector of sizes.
  std::vector<Tensor> known = constants_;
  for (int i = 0; i < call.input_count; ++i) {
    if (!is_small_tensor(call.operands[i]) || host().input_value(&call, i) == nullptr) continue;
    known[i] = call.operands[i]->clone();
  }
  if (!call.missed_value) infer(call, known);
}

/// Returns whether every output has a shape.
bool DerivedShapes::infer(Call& call, const std::vector<Tensor>& known) const {
  Context context = *context_;
  Emitter emitter(context, std::make_shared<ir::Graph>());
  context.make_variable = [&](const char* name, const Tensor& type, double) { return emitter.input(name, type); };
  emitter.agent = {call.graph_node().origin};
  Values inputs(known.size());
  for (size_t i = 0; i < known.size(); ++i) {
    if (call.operands[i] == nullptr) continue;
    inputs[i] = known[i].has_value() ? emitter.constant(known[i]) : emitter.input("", *call.operands[i]);
  }
  const Values results = lowering_(emitter, call.graph_node(), inputs);
  bool is_whole = true;
  for (int i = 0; i < call.output_count; ++i) {
    if (results[i] == nullptr) continue;
    const Tensor type = Tensor::of_type(*results[i]->type.abi());
    check(host().set_output_type(&call, i, type.abi()));
    is_whole = is_whole && type.has_shape();
  }
  return is_whole;
}

Values lower_expansion(Emitter& emitter, const ir::Node& node, const Values& inputs) {
  ir::Node twin = node;
  twin.inputs = inputs;
  for (ir::Value*& output : twin.outputs) {
    if (output != nullptr) output = emitter.graph().add_value("", without_shape(output->type));
  }
  return emitter.expand(twin);
}

}  // namespace tenon
