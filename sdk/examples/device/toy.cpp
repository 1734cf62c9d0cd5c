// A small device, "toy". Its memory is the host's, but behind handles, and its work waits in a queue as a GPU's does.
#include <algorithm>
#include <cstring>
#include <functional>
#include <tenon/pack.hpp>
#include <utility>
#include <vector>

namespace {

using Memory = std::vector<std::byte>;
using Queue = std::vector<std::function<void()>>;

template <class T>
T* address(tenon::DevicePointer pointer) {
  return reinterpret_cast<T*>(static_cast<Memory*>(pointer.memory)->data() + pointer.offset);
}

class Stream {
 public:
  explicit Stream(int index) { tenon::require(index == 0, "there is only toy:0"); }

  static void* allocate(size_t bytes) { return new Memory(bytes); }
  void release(void* memory) {
    synchronize();
    delete static_cast<Memory*>(memory);
  }

  void upload(const void* from, tenon::DevicePointer to, size_t bytes) {
    synchronize();
    std::memcpy(address<void>(to), from, bytes);
  }
  void download(tenon::DevicePointer from, void* to, size_t bytes) {
    synchronize();
    std::memcpy(to, address<void>(from), bytes);
  }
  void copy(tenon::DevicePointer from, tenon::DevicePointer to, size_t bytes) {
    launch([=] { std::memmove(address<void>(to), address<void>(from), bytes); });
  }

  void launch(std::function<void()> work) { queue_.push_back(std::move(work)); }
  void synchronize() {
    for (const auto& work : std::exchange(queue_, {})) work();
  }

  Queue record(const std::function<void()>& launches) {
    synchronize();
    launches();
    return std::exchange(queue_, {});
  }
  void replay(const Queue& recording) { queue_.insert(queue_.end(), recording.begin(), recording.end()); }

 private:
  Queue queue_;
};

/// y = f(a, b), on operands of one shape.
template <class F>
tenon::Run binary(F f) {
  return [f](tenon::Call& call) {
    const float* a = address<float>(call.input(0).device_pointer());
    const float* b = address<float>(call.input(1).device_pointer());
    auto* y = address<float>(call.output(0).device_pointer());
    const int64_t count = call.output(0).count();
    static_cast<Stream*>(call.stream())->launch([=] { std::transform(a, a + count, b, y, f); });
  };
}

bool has_equal_shapes(const tenon::Node& node) { return node.input(0).dims() == node.input(1).dims(); }

}  // namespace

TENON_OPS(pack) {
  pack.device<Stream>("toy");
  const tenon::Target without_broadcasting = tenon::only_if(has_equal_shapes, "toy");
  pack.extend("", "Add", tenon::onnx_opset).kernel<float>(binary(std::plus()), without_broadcasting);
  pack.extend("", "Mul", tenon::onnx_opset).kernel<float>(binary(std::multiplies()), without_broadcasting);
  // The new shape, input 1, stays on the host.
  pack.extend("", "Reshape", tenon::onnx_opset).kernel(tenon::any_type, tenon::view_input, {"toy", {1}});
}
