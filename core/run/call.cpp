#include "core/run/call.hpp"

#include "core/packs/host.hpp"
#include "core/tensor/device.hpp"

namespace tenon {

Call::Call(const ir::Node& graph_node, std::vector<const Tensor*> given, const std::vector<Tensor*>& results)
    : TenonCall{sizeof(TenonCall), static_cast<int32_t>(graph_node.input_count), static_cast<int32_t>(results.size()),
                &graph_node},
      operands(std::move(given)),
      fixed(results.size()) {
  const auto described = [](const Tensor* tensor) { return tensor != nullptr ? tensor->abi() : nullptr; };
  input_list_.resize(operands.size());
  output_list_.resize(results.size());
  std::transform(operands.begin(), operands.end(), input_list_.begin(), described);
  std::transform(results.begin(), results.end(), output_list_.begin(), described);
  inputs = input_list_.data();
  outputs = output_list_.data();
}

Tensor* Call::output(int i) const {
  require(i >= 0 && i < output_count, "there is no output ", i);
  return outputs[i] != nullptr ? const_cast<Tensor*>(&Tensor::from_abi(outputs[i])) : nullptr;
}

bool Call::outputs_are_empty() const {
  const auto is_empty = [](const TenonTensor* tensor) {
    return tensor == nullptr || (Tensor::from_abi(tensor).has_shape() && tensor->count == 0);
  };
  return !graph_node().has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE) &&
         std::all_of(output_list_.begin(), output_list_.end(), is_empty);
}

bool Call::infer() {
  values_read.clear();
  missed_value = false;
  const Callback<TenonCallback>& rule = graph_node().op->shape_rule;
  if (graph_node().infer_shapes) {
    graph_node().infer_shapes(*this);
    return !missed_value;
  }
  return rule && finished(rule.function(rule.user, this)) && !missed_value;
}

bool Call::prepare() {
  release_kernel();
  if (runtime->device != nullptr) stream = runtime->device->stream();
  const KernelEntry& kernel = *runtime->kernel;
  if (kernel.run != nullptr) prepared_ = {sizeof prepared_, kernel.user, kernel.run};
  is_prepared_ = kernel.run != nullptr || finished(kernel.prepare(kernel.user, this, &prepared_));
  for (const Alias& view : is_prepared_ ? views : std::vector<Alias>()) {
    const Tensor* made = output(view.output);
    require(made == nullptr || (made->has_shape() && view.offset + made->bytes() <= operands.at(view.input)->bytes()),
            "output ", view.output, " cannot be a view of input ", view.input);
  }
  for (const Alias& part : is_prepared_ ? embeddings : std::vector<Alias>()) {
    const Tensor* whole = output(part.output);
    require(whole == nullptr || (whole->has_shape() && part.offset + operands[part.input]->bytes() <= whole->bytes()),
            "input ", part.input, " cannot be a part of output ", part.output);
  }
  return is_prepared_;
}

void Call::release_kernel() {
  if (prepared_.release != nullptr) prepared_.release(prepared_.state);
  prepared_ = {sizeof prepared_};
  is_prepared_ = false;
  views.clear();
  overwrites.clear();
  embeddings.clear();
}

void Call::set_scratch(const Tensor& memory, size_t offset) {
  const Tensor start = memory.view(DType::uint8, {0}, offset);
  scratch = start.raw();
  scratch_offset = start.abi()->offset;
}

void Call::run() { check(prepared_.run(prepared_.state, this)); }

void Call::run_alone() {
  const bool skipped = outputs_are_empty();
  if (!skipped && !is_prepared_ && !prepare()) raise_status(TENON_NOT_YET);
  for (const Alias& view : views) {
    Tensor* made = output(view.output);
    if (made == nullptr) continue;
    const Tensor shared = operands[view.input]->view(made->dtype(), made->shape(), view.offset);
    if (fixed[view.output]) {
      made->copy_from(shared);
    } else {
      *made = shared.owned();
    }
  }
  for (int i = 0; i < output_count; ++i) {
    Tensor* made = output(i);
    if (made != nullptr && made->has_shape() && made->raw() == nullptr) *made = allocate(i, *made);
  }
  if (!skipped && has_run()) {
    Tensor memory;
    if (scratch_bytes() > 0) {
      memory = Tensor::of_type(DType::uint8, {static_cast<int64_t>(scratch_bytes())});
      memory.set_device(runtime->device);
      set_scratch(memory = allocate(-1, memory), 0);
    }
    run();
  }
  for (int i = 0; i < output_count; ++i) {
    Tensor* made = output(i);
    require(made == nullptr || fixed[i] || made->owner() || made->is_none(), "the kernel did not make output ", i);
    if (made != nullptr && made->dtype() == DType::string) *made = made->owned();
  }
  lent_strings.clear();
}

Tensor without_shape(const Tensor& type) {
  TenonTensor described = *type.abi();
  described.rank = -1;
  return Tensor::of_type(described);
}

bool is_compatible(const Tensor& found, const Tensor& expected) {
  if (found.is_none()) return expected.is_optional() || expected.is_none();
  return found.dtype() == expected.dtype() && found.is_sequence() == expected.is_sequence() &&
         (found.rank() < 0 || expected.rank() < 0 || !differs(found.dims(), expected.dims()));
}

std::string describe_inputs(const ir::Node& node, std::span<const Tensor* const> operands) {
  constexpr size_t most_listed = 8;
  std::vector<std::string> parts;
  for (size_t i = 0; i < node.input_count && parts.size() < most_listed; ++i) {
    if (operands[i] == nullptr) continue;
    const std::string& name = node.inputs[i]->name;
    parts.push_back(text(name.empty() ? "" : "'" + name + "' ", *operands[i]));
  }
  return parts.empty() ? "" : " with the inputs " + join(parts);
}

std::string describe(const Call& call) {
  const ir::Node& node = call.graph_node();
  const LoadedPack* pack = call.runtime->kernel->pack;
  return describe(node) + (pack != node.op->pack ? " on the kernel of pack " + pack->name : "") +
         describe_inputs(node, call.operands);
}

}  // namespace tenon
