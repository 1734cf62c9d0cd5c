// Kernels. A simple one is a function of a Call. One that has work to do once per set of shapes, needs scratch
// memory, or shares memory with an input, is a function of a Prepare that returns a function of a Call.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tenon/sdk/infer.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {

/// One run of a node. Outputs are allocated and not initialized. The host skips a node whose outputs are all empty.
class Call : public AttributeReader {
 public:
  explicit Call(TenonCall* call) : AttributeReader(call->node), call_(call) {}

  int input_count() const { return call_->input_count; }
  int output_count() const { return call_->output_count; }
  /// False if absent, as is an optional output that nothing reads.
  TensorView input(int i) const { return i < input_count() ? call_->inputs[i] : nullptr; }
  TensorView output(int i) const { return i < output_count() ? call_->outputs[i] : nullptr; }

  /// The elements, or null if absent.
  template <class T>
  const T* in(int i) const {
    return input(i).data<const T>();
  }
  template <class T>
  T* out(int i) const {
    return output(i).data<T>();
  }

  /// For an output whose shape depends on the data.
  TensorView allocate(int i, const Shape& shape) const {
    detail::check(detail::host->allocate(call_, i, shape.begin(), shape.size()));
    return output(i);
  }

  /// Makes output i, if present, equal to an input, an item of a sequence or a Handle.
  void set_output(int i, TensorView tensor) const { detail::check(detail::host->set_output(call_, i, tensor.abi())); }

  /// The key for a counter-based generator: it depends only on the seed, the step and the node.
  uint64_t random_key() const { return detail::host->random_key(call_); }

  /// Runs a graph attribute. `iteration` gives each trip of a loop its own random numbers.
  template <class Views = std::vector<TensorView>>
  std::vector<Handle> run_body(const char* name, const Views& inputs, int64_t iteration = 0) const {
    std::vector<const TenonTensor*> given;
    given.reserve(inputs.size());
    for (const TensorView& tensor : inputs) given.push_back(tensor.abi());
    std::vector<TenonTensor*> made(attribute<Body>(name).output_count());
    detail::check(detail::host->run_body(call_, name, iteration, given.data(), static_cast<int32_t>(given.size()),
                                         made.data(), static_cast<int32_t>(made.size())));
    return std::vector<Handle>(made.begin(), made.end());
  }

  std::byte* scratch() const { return static_cast<std::byte*>(call_->scratch); }

  /// For a kernel on a device: its stream, and its scratch memory.
  void* stream() const { return call_->stream; }
  DevicePointer device_scratch() const { return {call_->scratch, call_->scratch_offset}; }

 private:
  TenonCall* call_;
};

/// Uninitialized memory that is a kernel's own for the length of a run.
template <class T>
struct Scratch {
  T* operator()(const Call& call) const { return reinterpret_cast<T*>(call.scratch() + offset); }

  DevicePointer on_device(const Call& call) const {
    return {call.device_scratch().memory, call.device_scratch().offset + offset};
  }

  size_t offset = 0;
};

/// What runs for one set of shapes, on one thread at a time. It is empty if every output is a view.
using Run = std::function<void(Call&)>;

/// The argument of a kernel's preparation. The inputs' shapes are known, and so are those that the shape rule set.
class Prepare : public Signature {
 public:
  Prepare(TenonCall* call, TenonPrepared* prepared) : Signature(call), prepared_(prepared) {}

  /// For a kernel on a device.
  void* stream() const { return call_->stream; }

  /// Aligned to 64 bytes.
  template <class T>
  Scratch<T> scratch(int64_t count) const {
    const Scratch<T> made{prepared_->scratch_bytes};
    const Dim bytes = (Dim(count) * sizeof(T) + 63) / 64 * 64 + static_cast<int64_t>(made.offset);
    prepared_->scratch_bytes = static_cast<size_t>(bytes.raw());
    return made;
  }

  /// The output is a run of the input's elements, from `offset` on. The kernel does not write it.
  void view(int output_index, int input_index, int64_t offset = 0) const {
    const auto bytes = static_cast<size_t>(offset * size_of(input(input_index).dtype()));
    detail::host->view(call_, output_index, input_index, bytes);
  }

  /// The kernel is right even if the output has the input's address. The host decides whether it does.
  void may_overwrite(int output_index, int input_index) const {
    detail::host->may_overwrite(call_, output_index, input_index);
  }

  /// The input becomes a run of the output's elements, from `offset` on. The host may have it made there, and the
  /// kernel then finds it at the address to which it would copy it.
  void may_embed(int output_index, int input_index, int64_t offset) const {
    const auto bytes = static_cast<size_t>(offset * size_of(input(input_index).dtype()));
    detail::host->may_embed(call_, output_index, input_index, bytes);
  }

  /// The result of make(), which is called once for this node and key, whatever the shapes and the calling thread.
  template <class F>
  const auto& shared(const std::string& key, F make) const {
    using T = decltype(make());
    const auto create = [](void* user, void** object) {
      return detail::guarded([&] { *object = new T((*static_cast<F*>(user))()); });
    };
    void* object = nullptr;
    detail::check(detail::host->shared(
        call_, key.c_str(), create, &make, [](void* made) { delete static_cast<T*>(made); }, &object));
    return *static_cast<const T*>(object);
  }

 private:
  TenonPrepared* prepared_;
};

/// The kernel of an op whose output has the elements of input 0.
inline Run view_input(Prepare& p) {
  p.view(0, 0);
  return {};
}

}  // namespace tenon
