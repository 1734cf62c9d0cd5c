// The types and shapes of an emitted node's outputs.
#include <atomic>

#include "core/compile/derived_shapes.hpp"
#include "core/compile/emitter.hpp"
#include "core/packs/host.hpp"
#include "core/run/call.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// The inputs of a body that is being lowered. A scalar becomes a vector where the file declares one of one element,
/// as some producers do for a trip's number.
Values inputs_as_declared(Emitter& body, const ir::Graph& source) {
  Values inputs = body.graph().inputs;
  for (size_t i = 0; i < std::min(inputs.size(), source.inputs.size()); ++i) {
    const Tensor& given = inputs[i]->type;
    const Tensor& declared = source.inputs[i]->type;
    if (given.rank() != 0 || given.is_sequence() || given.is_optional()) continue;
    if (declared.rank() != 1 || declared.count() != 1) continue;
    inputs[i] = body.emit_role("reshape", {inputs[i], body.constant(Tensor::filled(DType::int64, {1}, 1))});
  }
  return inputs;
}

}  // namespace

Tensor with_symbols(const Tensor& type) {
  static std::atomic<int64_t> last_symbol = TENON_UNKNOWN;
  if (type.rank() < 0 || type.count() >= 0 || type.is_sequence() || type.is_optional()) return type;
  Dims dims = type.dims();
  for (Dim& dim : dims) {
    if (dim.raw() == TENON_UNKNOWN) dim = --last_symbol;
  }
  return Tensor::of_type(type.dtype(), dims);
}

void learn(Value& value, const Tensor& other) {
  const Tensor& type = value.type;
  if (value.producer == nullptr || other.rank() < 0 || type.count() >= 0 || type.is_sequence() || type.is_optional())
    return;
  Dims dims = other.dims();
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (Dim(type.shape()[axis]).known()) dims[axis] = type.shape()[axis];
  }
  value.type = Tensor::of_type(type.dtype(), dims);
}

void Emitter::infer(Node& node) {
  const OpEntry& op = *node.op;
  const auto may_run = [&](const KernelEntry& kernel) {
    return kernel.device == "cpu" || kernel.device == context_.device;
  };
  const bool may_stay = node.is_held || std::ranges::any_of(op.kernels, may_run);
  if (may_stay && !op.shape_rule && op.rules[TENON_RULE_EXPANSION] && !node.region && !node.has_bodies())
    node.infer_shapes = DerivedShapes(context_, node, lower_expansion);
  std::vector<Tensor*> results;
  for (Value* output : node.outputs) results.push_back(output != nullptr ? &output->type : nullptr);
  Call call(node, ir::types_of(node.inputs), results);
  // Each trial starts from the body as it was given.
  const std::vector<ir::Attribute> given = node.has_bodies() ? node.attributes : std::vector<ir::Attribute>();
  call.lower_body = [&](const char* name, std::span<const Tensor> input_types) {
    const size_t index = node.attribute(name) - node.attributes.data();
    Emitter& inner = begin_body(input_types);
    inner.graph().name = given[index].body.graph->name;
    const auto lower = [&] {
      return inner.inline_body(given[index].body, inputs_as_declared(inner, *given[index].body.graph));
    };
    node.attributes[index].body = inner.end_body(within([&] { return text("in ", name); }, lower));
  };
  if (node.op->shape_rule) require_known(*node.op->shape_rule.pack, node);
  call.infer();
  for (Tensor* type : results) {
    if (type != nullptr) *type = with_symbols(*type);
  }
  if (given.empty()) return;
  node.gather_captures();
  for (const ir::Attribute& attribute : node.attributes) {
    if (!attribute.body.graph) continue;
    for (const Node* inner : attribute.body.graph->nodes) node.traits |= inner->traits & ir::impure;
  }
}

}  // namespace tenon
