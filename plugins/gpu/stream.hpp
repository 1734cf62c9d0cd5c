// What a back end provides. Everything else in this folder is the same for OpenCL and CUDA.
#pragma once

#include <map>
#include <span>

#include "plugins/gpu/programs.hpp"
#include "tenon/sdk/tensor_view.hpp"

namespace tenon::gpu {

#include "plugins/gpu/kernels/shared.h"

/// Elements in the device's memory; null if absent.
struct Array {
  Array() = default;
  Array(DevicePointer start, DType type) : pointer(start), dtype(type) {}
  Array(TensorView tensor) : Array(tensor.device_pointer(), tensor ? tensor.dtype() : DType::undefined) {}

  explicit operator bool() const { return pointer.memory != nullptr; }
  Array operator+(int64_t elements) const {
    return *this ? Array({pointer.memory, pointer.offset + elements * size_of(dtype)}, dtype) : Array();
  }

  DevicePointer pointer;
  DType dtype = DType::undefined;
};

/// To what a product may round its float32 operands. Sums and results stay float32.
enum class Rounding { none, tf32, bf16 };

/// A batch of row-major products c = a b, where c is [m, n] and dense. A stride of 0 shares an operand.
struct Products {
  struct Operand {
    bool transposed = false;
    int64_t row_stride = 0;  ///< as stored
    int64_t batch_stride = 0;
  };

  int64_t m, n, k;
  Operand a, b;
  int64_t batch = 1;
  Rounding rounding = Rounding::none;
};

inline constexpr size_t most_parameters = 24;

/// An argument, as its parameter's type has it.
struct Slot {
  bool is_address() const { return kind == Parameter::Kind::pointer || kind == Parameter::Kind::fault; }

  Parameter::Kind kind;
  const void* data;  ///< a DevicePointer, for an address
  size_t bytes;
};

/// The stream of sdk/device.hpp, with what kernels need besides.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  virtual void upload(const void* from, DevicePointer to, size_t bytes) = 0;
  virtual void copy(DevicePointer from, DevicePointer to, size_t bytes) = 0;
  void download(DevicePointer from, void* to, size_t bytes);
  /// Waits, and throws the first fault that a kernel has reported since the last call.
  void synchronize();

  /// The back end's handle of a kernel, which is compiled on first use.
  void* function(const KernelSource& kernel, DType type);
  /// Runs `groups` work-groups of GROUP items.
  virtual void launch(void* function, int64_t groups, std::span<const Slot> arguments) = 0;
  /// By the vendor's BLAS, in float32 or float64.
  virtual void multiply(const Products& products, Array a, Array b, Array c) = 0;

  /// Holds a Fault.
  DevicePointer fault() const { return fault_; }
  /// The number by which a fault names what it is about, such as "the offset".
  int subject(const std::string& words);

 protected:
  virtual void* load(const KernelSource& kernel, DType type) = 0;
  /// Waits for the work before it.
  virtual void read(DevicePointer from, void* to, size_t bytes) = 0;
  void clear_fault();

  DevicePointer fault_;  // the back end allocates and clears it

 private:
  std::map<std::pair<const KernelSource*, DType>, void*> functions_;
  std::vector<std::string> subjects_;
};

/// Each back end defines these two.
extern const char* const device_name;
Stream& as_stream(void* handle);

}  // namespace tenon::gpu
