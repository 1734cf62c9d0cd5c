// The emitter's inputs and constants, and the values that a body takes from the graphs around it.
#include <utility>

#include "core/compile/emitter.hpp"
#include "core/compile/fold.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

}  // namespace

Value* Emitter::input(std::string name, const Tensor& type) {
  Tensor described = Tensor::of_type(*type.abi());
  described.set_device(nullptr);  // placement comes later
  return graph_->add_input(std::move(name), with_symbols(described));
}

Value* Emitter::constant(Tensor tensor, std::string name) {
  // A graph that is saved must keep each initializer in one piece, so it cannot have a copy for some of the readers.
  if (context_.goal != Context::Goal::run && !is_aligned(tensor)) tensor = aligned(tensor);
  if (!name.empty() || tensor.bytes() > small_constant_bytes)
    return graph_->add_value(std::move(name), std::move(tensor));
  std::string key = {static_cast<char>(tensor.dtype()), static_cast<char>(tensor.rank())};
  key.append(reinterpret_cast<const char*>(tensor.shape().begin()), tensor.rank() * sizeof(int64_t));
  key.append(reinterpret_cast<const char*>(tensor.raw()), tensor.bytes());
  Value*& value = small_constants_[key];
  if (value == nullptr || !value->is_constant()) value = graph_->add_value("", std::move(tensor));
  return value;
}

Value* Emitter::derived_constant(const Tensor& tensor, std::string name) {
  Value* value = constant(context_.constants->share(tensor), std::move(name));
  if (tensor.has_shape() && tensor.bytes() >= large_constant_bytes) fresh_constants_.push_back(value);
  return value;
}

void Emitter::drop_unused_constants(const Values& kept) {
  for (Value* value : std::exchange(fresh_constants_, {})) {
    if (value->uses.empty() && !value->is_result && std::ranges::count(kept, value) == 0) value->drop_data();
  }
}

/// A weight lies where its file has it, which need not suit its element type.
Value* Emitter::readable(Value* value) {
  if (value == nullptr || is_aligned(value->type)) return value;
  Value*& copy = aligned_copies_[value];
  if (copy == nullptr || !copy->is_constant()) copy = derived_constant(aligned(value->type), value->name);
  return copy;
}

Value* Emitter::local(Value* value) {
  value = ir::current(value);
  if (value == nullptr || value->graph == graph_.get()) return value;
  const Node* waiting = value->producer != nullptr && value->producer->waits ? value->producer : nullptr;
  if (!value->is_constant() && waiting == nullptr) {
    require(parent_ != nullptr, "a value was used outside the graph that has it");
    return graph_->capture(parent_->local(value));
  }
  // A body has constants of its own, so that its rewrites see them.
  Value* copy = ir::current(outer_constants_[value]);
  if (copy != nullptr && (copy->is_constant() || copy->producer != nullptr)) return copy;
  if (waiting == nullptr) return outer_constants_[value] = constant(value->type, value->name);
  const Values copies = emit(*waiting);
  return outer_constants_[value] = copies[std::ranges::find(waiting->outputs, value) - waiting->outputs.begin()];
}

}  // namespace tenon
