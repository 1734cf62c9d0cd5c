// Reading a graph and adding nodes to it: what gradient rules, expansions and rewrites are written in.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tenon/sdk/attribute.hpp"

namespace tenon {

/// The ONNX opset in which emit() spells standard ops, whatever the model's is.
inline constexpr int onnx_opset = 29;

class Node;

namespace detail {

/// The graph that the rule on this thread is adding to.
inline thread_local TenonEditor* editor = nullptr;

class EditorScope {
 public:
  explicit EditorScope(TenonEditor* inner) : outer_(std::exchange(editor, inner)) {}
  EditorScope(const EditorScope&) = delete;
  EditorScope& operator=(const EditorScope&) = delete;
  ~EditorScope() { editor = outer_; }

 private:
  TenonEditor* outer_;
};

/// "ai.tenon.SumLike" is the op SumLike of the domain ai.tenon.
inline std::pair<std::string_view, std::string_view> split_op(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

}  // namespace detail

/// An edge of the graph, or an absent operand, with what is known of its type. Its sizes are often unknown, so a rule
/// should emit Shape rather than ask for them.
class Value : public TypeView {
 public:
  Value() = default;
  explicit Value(TenonValue* handle)
      : TypeView(handle != nullptr ? detail::host->value_type(handle) : nullptr), handle_(handle) {}

  TenonValue* handle() const { return handle_; }
  friend bool operator==(Value a, Value b) { return a.handle_ == b.handle_; }
  friend bool operator!=(Value a, Value b) { return !(a == b); }

  /// The model's name for it; "" if a rule made it.
  std::string_view name() const { return *this ? detail::host->value_name(handle_) : ""; }

  /// Its data; false unless it is a constant. A weight that is being trained is not one.
  TensorView constant() const {
    const bool is_known = *this && get().data != nullptr && (get().flags & TENON_IS_PARTIAL) == 0;
    return is_known && !on_device() ? abi() : nullptr;
  }

  /// The node that computes it; false if there is none, or it is not of that op.
  Node producer() const;
  Node producer(std::string_view op) const;

  /// The nodes that read its elements, once per use. The graph's output counts as a false one.
  std::vector<Node> consumers() const;
  /// Their number, in constant time.
  int use_count() const { return detail::host->consumers(handle_, nullptr, 0); }
  bool used_once() const { return use_count() == 1; }

 private:
  TenonValue* handle_ = nullptr;
};

struct Values : std::vector<Value> {
  using vector::vector;
  Values(Value only) : vector{only} {}

  Values& append(const Values& more) & {
    insert(end(), more.begin(), more.end());
    return *this;
  }
  Values append(const Values& more) && { return std::move(append(more)); }

  std::vector<TenonValue*> handles() const {
    std::vector<TenonValue*> raw;
    raw.reserve(size());
    for (Value value : *this) raw.push_back(value.handle());
    return raw;
  }
};

class Node : public AttributeReader {
 public:
  explicit Node(const TenonNode* node = nullptr) : AttributeReader(node) {
    if (node != nullptr) detail::host->node_info(node, &info_);
  }

  explicit operator bool() const { return node_ != nullptr; }
  friend bool operator==(const Node& a, const Node& b) { return a.node_ == b.node_; }

  std::string_view domain() const { return info_.domain; }
  std::string_view op_type() const { return info_.op_type; }
  /// As in is("Relu") or is("ai.tenon.SumLike").
  bool is(std::string_view op) const { return *this && detail::split_op(op) == std::pair(domain(), op_type()); }
  /// TENON_OP_* flags, its bodies' too.
  uint32_t traits() const { return info_.traits; }

  int input_count() const { return info_.inputs; }
  int output_count() const { return info_.outputs; }
  /// False if absent. A simplification runs before the outputs' types are known.
  Value input(int i) const { return i < input_count() ? Value(detail::host->node_input(node_, i)) : Value(); }
  Value output(int i) const { return i < output_count() ? Value(detail::host->node_output(node_, i)) : Value(); }
  Values inputs() const { return operands(0, input_count()); }
  /// The outer values that its bodies read. A gradient rule numbers them after the inputs.
  Values captures() const { return operands(input_count(), input_count() + info_.captures); }

  /// The attributes that the node gives, for passing on to another.
  Attributes attributes(std::initializer_list<std::string_view> except = {}) const {
    Attributes given;
    for (int i = 0; i < info_.attributes; ++i) {
      auto found = detail::sized<TenonAttribute>();
      detail::host->attribute_at(node_, i, &found);
      if (std::find(except.begin(), except.end(), found.name) == except.end()) given.emplace_back(found);
    }
    return given;
  }

 private:
  Values operands(int first, int last) const {
    Values found;
    for (int i = first; i < last; ++i) found.emplace_back(detail::host->node_input(node_, i));
    return found;
  }

  TenonNodeInfo info_ = detail::sized<TenonNodeInfo>();
};

inline Node Value::producer() const { return Node(*this ? detail::host->producer(handle_) : nullptr); }

inline Node Value::producer(std::string_view op) const {
  const Node node = producer();
  return node.is(op) ? node : Node();
}

inline std::vector<Node> Value::consumers() const {
  std::vector<const TenonNode*> nodes(use_count());
  detail::host->consumers(handle_, nodes.data(), static_cast<int32_t>(nodes.size()));
  return std::vector<Node>(nodes.begin(), nodes.end());
}

/// Adds a node and returns its outputs, with their types inferred. A node that nothing reads costs nothing.
[[gnu::noinline]] inline Values emit(int output_count, std::string_view op, const Values& inputs,
                                     const Attributes& attributes = {}) {
  const std::string domain(detail::split_op(op).first);
  const std::string op_type(detail::split_op(op).second);
  const std::vector<TenonValue*> operands = inputs.handles();
  std::vector<TenonAttribute> structs;
  std::vector<const TenonAttribute*> pointers;
  structs.reserve(attributes.size());
  for (const Attribute& attribute : attributes) pointers.push_back(&structs.emplace_back(attribute.abi()));

  auto node = detail::sized<TenonNewNode>();
  node.opset = domain.empty() ? onnx_opset : 0;
  node.domain = domain.c_str();
  node.op_type = op_type.c_str();
  node.input_count = static_cast<int32_t>(operands.size());
  node.attribute_count = static_cast<int32_t>(pointers.size());
  node.output_count = output_count;
  node.inputs = operands.data();
  node.attributes = pointers.data();
  std::vector<TenonValue*> outputs(output_count);
  detail::check(detail::host->emit(detail::editor, &node, outputs.data()));
  return Values(outputs.begin(), outputs.end());
}

[[gnu::noinline]] inline Value emit(std::string_view op, const Values& inputs, const Attributes& attributes = {}) {
  return emit(1, op, inputs, attributes)[0];
}

/// Copies a tensor into the graph.
inline Value constant(TensorView tensor) {
  TenonValue* made = nullptr;
  detail::check(detail::host->constant(detail::editor, tensor.abi(), &made));
  return Value(made);
}

template <class T>
[[gnu::noinline]] Value constant(DType dtype, const Shape& shape, const std::vector<T>& items) {
  require(shape.product() == static_cast<int64_t>(items.size()), items.size(), " elements do not fill ", shape);
  const Handle tensor = Handle::allocate(dtype, shape);
  store_as(dtype, items.data(), tensor.count(), tensor.raw());
  return constant(tensor);
}

/// An int64 vector: axes, sizes or bounds.
inline Value ints(const Ints& items) { return constant(DType::int64, {static_cast<int64_t>(items.size())}, items); }
[[gnu::noinline]] inline Value scalar(DType dtype, double number) { return constant(dtype, {}, Floats{number}); }

/// For an optimizer: state with the type and shape of `like`, which lasts between steps and is checkpointed.
inline Value variable(const char* name, TypeView like, double fill = 0) {
  TenonValue* made = nullptr;
  detail::check(detail::host->variable(detail::editor, name, like.abi(), fill, &made));
  return Value(made);
}

/// Once the rule returns, whatever read `old_value` reads `new_value`. An absent `old_value` is ignored.
inline void replace(Value old_value, Value new_value) {
  if (old_value) detail::check(detail::host->replace(detail::editor, old_value.handle(), new_value.handle()));
}

/// A graph attribute whose nodes `build(inputs)` emits, returning its outputs. It may use outer values.
template <class F>
Body make_body(const std::vector<Type>& input_types, F build) {
  const detail::TypeList types(input_types);
  std::vector<TenonValue*> inputs(input_types.size());
  TenonEditor* inner = nullptr;
  detail::check(detail::host->begin_body(detail::editor, types.pointers.data(), types.count, &inner, inputs.data()));
  const detail::EditorScope scope(inner);
  const std::vector<TenonValue*> outputs = Values(build(Values(inputs.begin(), inputs.end()))).handles();
  Body body;
  detail::check(detail::host->end_body(inner, outputs.data(), static_cast<int32_t>(outputs.size()), &body.handle));
  return body;
}

/// Emits a body's nodes on these inputs, and returns its outputs.
inline Values inline_body(Body body, const Values& inputs) {
  std::vector<TenonValue*> outputs(body.output_count());
  detail::check(detail::host->inline_body(detail::editor, body.handle, inputs.handles().data(),
                                          static_cast<int32_t>(inputs.size()), outputs.data(), body.output_count()));
  return Values(outputs.begin(), outputs.end());
}

/// Inside make_body: the gradients of `xs`, which are its inputs or outer values, from those of `ys`. An absent entry
/// of `y_gradients` is zero. A value that is listed twice gets its gradient once, and zeros the second time.
inline Values gradients(const Values& ys, const Values& y_gradients, const Values& xs) {
  require(ys.size() == y_gradients.size(), ys.size(), " outputs were given ", y_gradients.size(), " gradients");
  std::vector<TenonValue*> found(xs.size());
  detail::check(detail::host->gradients(detail::editor, ys.handles().data(), y_gradients.handles().data(),
                                        static_cast<int32_t>(ys.size()), xs.handles().data(),
                                        static_cast<int32_t>(xs.size()), found.data()));
  return Values(found.begin(), found.end());
}

}  // namespace tenon
