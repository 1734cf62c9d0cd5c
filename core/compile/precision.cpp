#include "core/compile/precision.hpp"

#include "core/packs/schema.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

constexpr const char* implicit_annotation = "__implicit";

bool is_rounded(const Value* value) {
  return value != nullptr && halves.contains(value->type.dtype()) && value->producer != nullptr &&
         is_implicit_rounding(*value->producer);
}

DType wide_type_of(const Node& node) {
  const DType dtype = kernel_type(node);
  const bool widens_ints = node.op->has(TENON_OP_WIDENS_INTS) && integers.contains(dtype) && dtype != DType::uint64;
  return halves.contains(dtype) ? DType::float32 : widens_ints ? DType::int64 : dtype;
}

/// An input of which only the type is read keeps that type, unless the schema ties it to the others'.
bool should_widen(const Node& node, size_t i, DType wide) {
  const Parameter& parameter = node.op->input(i);
  if (node.inputs[i] == nullptr || !parameter.types.contains(wide)) return false;
  const DType dtype = node.inputs[i]->type.dtype();
  if (dtype != kernel_type(node) && !(halves.contains(dtype) && wide == DType::float32)) return false;
  if (node.reads(i) || node.op->type_variables.empty()) return true;
  const auto is_tied = [&](const Parameter& other) {
    return other.type_variable == parameter.type_variable && !other.has(TENON_PARAM_SHAPE_ONLY);
  };
  return parameter.type_variable == node.op->type_variables[0].first || std::ranges::any_of(node.op->inputs, is_tied);
}

bool has_only_typed_tensors(const Node& node) {
  const auto is_typed_tensor = [](const Value* value) {
    return value == nullptr ||
           (value->type.dtype() != DType::undefined && !value->type.is_sequence() && !value->type.is_optional());
  };
  return !node.has_bodies() && std::ranges::all_of(node.inputs, is_typed_tensor) &&
         std::ranges::all_of(node.outputs, is_typed_tensor);
}

/// Whether a kernel that serves any type, as Reshape's does, would pass a rounded value on. A cache that is fed in the
/// narrow type stays in it.
bool passes_on_rounded(const Node& node) {
  if (node.outputs.empty() || std::ranges::none_of(node.inputs, is_rounded)) return false;
  const KernelEntry* kernel = find_kernel(node, "cpu");
  if (kernel == nullptr || !kernel->types.contains(DType::float32)) return false;
  bool passes = false;
  for (size_t i = 0; i < node.input_count; ++i) {
    const Parameter& input = node.op->input(i);
    if (!node.reads(i) || input.type_variable.empty() || input.type_variable != node.op->output(0).type_variable)
      continue;
    const bool is_fed = node.inputs[i]->producer == nullptr && !node.inputs[i]->is_constant();
    if (is_fed && input.has(TENON_PARAM_MOVED)) return false;
    passes = passes || is_rounded(node.inputs[i]);
  }
  return passes;
}

}  // namespace

bool is_implicit_rounding(const Node& node) { return node.attribute(implicit_annotation) != nullptr; }

bool has_wider_kernel(const Node& node) {
  const DType wide = wide_type_of(node);
  return wide != kernel_type(node) && node.op->has_kernel("cpu", wide);
}

std::optional<DType> wider_type(const Node& node, bool has_kernel, const Context& context) {
  if (context.goal != Context::Goal::run) return std::nullopt;
  if (!has_kernel && has_wider_kernel(node)) return wide_type_of(node);
  // A device has kernels for the narrow types, and is meant to use them.
  if (!halves.contains(kernel_type(node)) || context.stream) return std::nullopt;
  if (node.has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE) || !has_only_typed_tensors(node)) return std::nullopt;
  if (has_kernel) return passes_on_rounded(node) ? std::optional(DType::float32) : std::nullopt;
  // An expansion's constants and casts would have the narrow type of its data.
  const bool has_narrow_data = node.input_count > 0 && node.reads(0) && should_widen(node, 0, DType::float32);
  return has_narrow_data && node.op->rules[TENON_RULE_EXPANSION] ? std::optional(DType::float32) : std::nullopt;
}

Values widen(Emitter& emitter, const Node& node, DType wide) {
  Node widened = node;
  for (size_t i = 0; i < node.input_count; ++i) {
    if (should_widen(node, i, wide)) widened.inputs[i] = emitter.cast(node.inputs[i], wide);
  }
  require(widened.inputs != node.inputs, "no pack has a kernel for the type ", kernel_type(node));
  Values results = emitter.emit(std::move(widened));
  for (size_t i = 0; i < results.size(); ++i) {
    if (node.outputs[i] == nullptr || results[i] == nullptr) continue;
    const DType narrow = node.outputs[i]->type.dtype();
    if (!halves.contains(narrow) || results[i]->type.dtype() != DType::float32) {
      results[i] = emitter.cast(results[i], narrow);
      continue;
    }
    const auto to = ir::Attribute::integer("to", static_cast<int64_t>(narrow));
    results[i] = emitter.emit_role("cast", {results[i]}, {to, ir::Attribute::integer(implicit_annotation, 1)});
  }
  return results;
}

void skip_implicit_rounding(Node& node, const Registry& registry) {
  if (node.input_count != 1 || !is_rounded(node.inputs[0]) || node.op != registry.role("cast")) return;
  const ir::Attribute* to = node.attribute("to");
  if (to != nullptr && to->ints == Ints{static_cast<int64_t>(node.inputs[0]->type.dtype())}) return;
  node.inputs[0] = ir::current(node.inputs[0]->producer->inputs[0]);
}

}  // namespace tenon
