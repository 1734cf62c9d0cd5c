#include "core/compile/fold.hpp"

#include <optional>

#include "core/compile/precision.hpp"
#include "core/packs/schema.hpp"
#include "core/run/call.hpp"
#include "core/tensor/weights.hpp"

namespace tenon {
namespace {

// Folding may make a constant this large, or this many times its inputs' size, as packing and dequantizing do.
constexpr size_t folded_bytes = size_t{1} << 20;
constexpr size_t folded_growth = 16;
// From this size on, a constant is taken for a weight, which the rewrites may prefer in its compact form.
constexpr size_t weight_bytes = size_t{4} << 10;

struct KnownInputs {
  size_t bytes = 0;
  bool partly = false;
  bool waiting = false;
};

/// Nothing, if the kernel could not run on the inputs, even once those that wait are computed.
std::optional<KnownInputs> known_inputs(const ir::Node& node) {
  KnownInputs known;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i] == nullptr) continue;
    const Tensor& type = node.inputs[i]->type;
    if (!type.has_shape()) return std::nullopt;
    if (!node.reads(i)) continue;
    const bool moves_sizes = type.raw() != nullptr && node.op->input(i).has(TENON_PARAM_MOVED);
    const bool waits = node.inputs[i]->producer != nullptr && node.inputs[i]->producer->waits;
    if (!type.has_value() && !moves_sizes && !waits) return std::nullopt;
    known.bytes += type.bytes();
    known.partly = known.partly || (!type.has_value() && !waits);
    known.waiting = known.waiting || waits;
  }
  return known;
}

template <class F>
bool every_output(const ir::Node& node, F test) {
  return std::all_of(node.outputs.begin(), node.outputs.end(),
                     [&](const ir::Value* output) { return output == nullptr || test(output->type); });
}

/// Nothing if the kernel fails; the run reports that, if the node is ever reached.
std::vector<Tensor> evaluate(const ir::Node& node) {
  NodeRuntime runtime{find_kernel(node, "cpu")};
  if (runtime.kernel == nullptr) return {};
  std::vector<Tensor> made(node.outputs.size());
  std::vector<Tensor*> results(made.size());
  for (size_t i = 0; i < made.size(); ++i) {
    if (node.outputs[i] == nullptr) continue;
    made[i] = Tensor::of_type(*node.outputs[i]->type.abi());
    results[i] = &made[i];
  }
  Call call(node, ir::types_of(node.inputs), results);
  call.runtime = &runtime;
  try {
    call.run_alone();
  } catch (const Error&) {
    return {};
  }
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.reads(i)) release_pages(node.inputs[i]->type);
  }
  return made;
}

/// The quantized filters of a network's first layers are tiny, but meet its largest activations.
bool is_quantized_weight(const ir::Value* input) {
  return input != nullptr && input->type.rank() >= 2 && size_of(input->type.dtype()) == 1 &&
         input->type.dtype() != DType::boolean;
}

bool should_wait(const ir::Node& node, const KnownInputs& inputs) {
  const auto is_compact = [&](const Tensor& type) { return !type.has_shape() || 2 * type.bytes() < 3 * inputs.bytes; };
  const bool reads_weight = inputs.bytes >= weight_bytes || std::ranges::any_of(node.inputs, is_quantized_weight);
  return is_implicit_rounding(node) || (reads_weight && !every_output(node, is_compact));
}

}  // namespace

bool fold(ir::Node& node, Folding folding) {
  node.waits = false;
  if (node.outputs.empty() || node.has(ir::impure) || node.has_bodies()) return false;
  if (every_output(node, [](const Tensor& type) { return type.has_value(); })) return true;
  const std::optional<KnownInputs> inputs = known_inputs(node);
  if (!inputs) return false;
  const bool eager = folding != Folding::small && !inputs->partly;
  const size_t limit = eager ? std::max(folded_bytes, folded_growth * inputs->bytes) : small_constant_bytes;
  const auto is_small = [&](const Tensor& type) {
    return type.has_shape() ? type.bytes() <= limit : eager && !type.is_sequence() && !type.is_optional();
  };
  if (!every_output(node, is_small)) return false;
  if (inputs->waiting || (folding != Folding::all && should_wait(node, *inputs))) {
    node.waits = eager && folding == Folding::compact;
    return false;
  }
  std::vector<Tensor> made = evaluate(node);

  bool is_whole = !made.empty();
  for (Tensor& tensor : made) {
    const Ints sizes = inputs->partly && tensor.raw() != nullptr ? tensor.to_vector<int64_t>() : Ints();
    if (std::all_of(sizes.begin(), sizes.end(), [](Dim size) { return size.known(); })) continue;
    tensor.set_kind(TENON_TENSOR, TENON_IS_PARTIAL);
    is_whole = false;
  }
  // A node that stays in the graph has no constant outputs.
  for (size_t i = 0; i < made.size(); ++i) {
    if (node.outputs[i] != nullptr && (is_whole || !made[i].has_value())) node.outputs[i]->type = std::move(made[i]);
  }
  return is_whole;
}

}  // namespace tenon
