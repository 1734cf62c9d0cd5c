// Shape rules.
#pragma once

#include <vector>

#include "tenon/sdk/attribute.hpp"

namespace tenon {

/// What a shape rule and a kernel's preparation know of a node.
class Signature : public AttributeReader {
 public:
  explicit Signature(TenonCall* call) : AttributeReader(call->node), call_(call) {}

  int input_count() const { return call_->input_count; }
  int output_count() const { return call_->output_count; }
  /// False if absent.
  TypeView input(int i) const { return i < input_count() ? call_->inputs[i] : nullptr; }
  TypeView output(int i) const { return i < output_count() ? call_->outputs[i] : nullptr; }

  /// Whether value(i) can be read now.
  bool has_value(int i) const {
    const TenonTensor* found = detail::host->input_value(call_, i);
    return found != nullptr && (found->flags & TENON_IS_PARTIAL) == 0;
  }

  /// An input's data. If only the run will know it, the host asks again then, and whenever it changes.
  TensorView value(int i) const {
    require(static_cast<bool>(input(i)), "input ", i, " is absent");
    return has_value(i) ? detail::host->input_value(call_, i) : throw detail::NotYet();
  }

 protected:
  TenonCall* call_;
};

/// The argument of a shape rule. The host has checked the node against its schema, and has given the outputs the
/// element types that the schema implies. The rule checks everything else that the kernel relies on, since it always
/// runs on the concrete shapes before the kernel does.
class Infer : public Signature {
 public:
  using Signature::Signature;

  /// Each of these ignores an absent output.
  void set(int i, const Dims& dims) const {
    edit(i, [&](Type& type) { type.dims = dims; });
  }
  void set_dtype(int i, DType dtype) const {
    edit(i, [&](Type& type) { type.dtype = dtype; });
  }
  void set_type(int i, const Type& given) const {
    edit(i, [&](Type& type) { type = given; });
  }

  /// Gives an int64 output its shape and its elements, for an op that reports sizes.
  void set_value(int i, const Dims& dims, const Dims& sizes) const {
    const Type type{DType::int64, dims};
    TenonTensor described = type.abi();
    described.data = const_cast<Dim*>(sizes.begin());
    detail::check(detail::host->set_output_type(call_, i, &described));
  }

  /// The elements of an input that lists sizes, as far as they are known.
  Dims sizes(int i) const {
    if (const TenonTensor* found = detail::host->input_value(call_, i)) return TensorView(found).ints();
    return unknown_dims(input(i).count());
  }

  /// Refuses input i, if present, unless it can have these dims.
  void expect(int i, const char* name, const Dims& dims) const {
    if (!input(i) || !input(i).has_rank()) return;
    require(!differs(input(i).dims(), dims), name, " has the shape ", input(i).dims(), ", but ", dims, " is expected");
  }

  /// The dims of input i, which must have that rank.
  Dims dims(int i, const char* name, int rank) const {
    if (!input(i).has_rank()) return unknown_dims(rank);
    require(input(i).rank() == rank, name, " has the shape ", input(i).dims(), ", but rank ", rank, " is expected");
    return input(i).dims();
  }

  /// The types of a body's outputs. The last call for a body must cover every input that the kernel will give it.
  std::vector<Type> infer_body(const char* name, const std::vector<Type>& inputs) const {
    const detail::TypeList given(inputs);
    std::vector<const TenonTensor*> found(attribute<Body>(name).output_count());
    detail::check(detail::host->infer_body(call_, name, given.pointers.data(), given.count, found.data(),
                                           static_cast<int32_t>(found.size())));
    std::vector<Type> types;
    types.reserve(found.size());
    for (const TenonTensor* type : found) types.push_back(TypeView(type).type());
    return types;
  }

 private:
  template <class F>
  void edit(int i, F change) const {
    if (!output(i)) return;
    Type type = output(i).type();
    change(type);
    const TenonTensor described = type.abi();
    detail::check(detail::host->set_output_type(call_, i, &described));
  }
};

/// Output 0 has the shape of input 0.
inline void like_input(Infer& c) { c.set(0, c.input(0).dims()); }

/// Output 0 has the shape to which all inputs broadcast.
inline void broadcast_inputs(Infer& c) {
  Dims dims;
  for (int i = 0; i < c.input_count(); ++i) {
    if (c.input(i)) dims = broadcast(dims, c.input(i).dims());
  }
  c.set(0, dims);
}

}  // namespace tenon
