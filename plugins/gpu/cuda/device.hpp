// The CUDA back end: the driver's API, cuBLAS for large products, and graphs for replaying a step.
#pragma once

#include <cublas_v2.h>
#include <cuda.h>

#include <functional>
#include <memory>
#include <optional>

#include "plugins/gpu/stream.hpp"

namespace tenon::gpu {

/// Keeps a handle of CUDA's, and releases it.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

inline void* address(DevicePointer pointer) {
  return pointer.memory != nullptr ? static_cast<std::byte*>(pointer.memory) + pointer.offset : nullptr;
}

/// Makes a context the calling thread's for as long as it lasts, and then gives the thread back its own. As an argument
/// it stands for the stream, and lasts until the call has returned.
class Entered {
 public:
  explicit Entered(CUcontext context, CUstream stream = nullptr);
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered();

  operator CUstream() const { return stream_; }

 private:
  CUstream stream_;
  std::optional<CUcontext> callers_;
};

struct OpenGpu {
  CUcontext context;
  CUuuid uuid;
};

/// Nothing if this process has opened several, or the driver cannot tell one GPU from another.
std::optional<OpenGpu> only_open_gpu();

class Gpu;

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int index);
  ~CudaStream() override;

  void* allocate(size_t bytes);
  void release(void* memory);
  void upload(const void* from, DevicePointer to, size_t bytes) override;
  void copy(DevicePointer from, DevicePointer to, size_t bytes) override;
  void launch(void* function, int64_t groups, std::span<const Slot> arguments) override;
  void multiply(const Products& products, Array a, Array b, Array c) override;

  Owned<CUgraphExec> record(const std::function<void()>& work);
  void replay(const Owned<CUgraphExec>& graph);

  [[nodiscard]] Entered enter() const;

  /// The convolutions' handle, which they make on first use.
  std::shared_ptr<void> cudnn;

 private:
  void* load(const KernelSource& kernel, DType type) override;
  void read(DevicePointer from, void* to, size_t bytes) override;
  Owned<void*> allocate_owned(size_t bytes);
  cublasHandle_t blas();

  Gpu& gpu_;
  Owned<CUstream> stream_;
  Owned<void*> fault_memory_;
  Owned<void*> blas_workspace_;
  Owned<cublasHandle_t> blas_;
};

}  // namespace tenon::gpu
