#include "plugins/gpu/cuda/device.hpp"

#include <array>
#include <mutex>

#include "plugins/gpu/counter.hpp"
#include "plugins/gpu/cuda/compiler.hpp"
#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// What cuBLAS's manual recommends for the newest GPUs. With a workspace, it allocates nothing in a recorded step.
constexpr size_t blas_workspace_bytes = size_t{32} << 20;
/// The first compute capability whose tensor cores have TF32 and bfloat16.
constexpr int ampere = 80;

const Library& driver() {
  static const Library library("NVIDIA's driver", {"libcuda.so.1"});
  return library;
}

const Library& cublas() {
  static const Library library = [] {
    // What this file calls has not changed since CUDA 11.
    std::vector<std::string> versions;
    for (int major = CUBLAS_VER_MAJOR; major >= 11; --major) versions.push_back(to_text(major));
    return toolkit_library("the CUDA toolkit's cuBLAS", "cublas", versions);
  }();
  return library;
}

void check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  TENON_IMPORT(driver, cuGetErrorString)(status, &reason);
  fail(function, " failed with the status ", static_cast<int>(status), ": ", reason != nullptr ? reason : "unknown");
}

void check(cublasStatus_t status, const char* function) {
  if (status != CUBLAS_STATUS_SUCCESS) fail(function, " failed: ", TENON_IMPORT(cublas, cublasGetStatusString)(status));
}

#define CU(function, ...) check(TENON_IMPORT(driver, function)(__VA_ARGS__), #function)
#define CUBLAS(function, ...) check(TENON_IMPORT(cublas, function)(__VA_ARGS__), #function)

CUdeviceptr number(DevicePointer pointer) { return reinterpret_cast<CUdeviceptr>(address(pointer)); }

/// The header overloads this one for C++, so TENON_IMPORT cannot tell its type.
auto rounding_gemm() {
  using Gemm =
      cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*, const void*,
                     cudaDataType, int, long long, const void*, cudaDataType, int, long long, const void*, void*,
                     cudaDataType, int, long long, int, cublasComputeType_t, cublasGemmAlgo_t);
  using Declared = decltype(static_cast<Gemm*>(cublasGemmStridedBatchedEx));
  static const auto found = reinterpret_cast<Declared>(cublas().find("cublasGemmStridedBatchedEx"));
  return found;
}

int count_gpus() {
  int count = 0;
  CU(cuInit, 0);
  CU(cuDeviceGetCount, &count);
  return count;
}

/// Kernels see no options, so the nodes that have products are told.
Values allow_tf32(Rule& r) {
  constexpr std::string_view with_products[] = {
      "MatMul", "ai.tenon.TransposedMatMul", "ai.tenon.ChannelsLastConv", "ai.tenon.ConvFilterGrad", "LSTM", "GRU",
      "RNN",    "ai.tenon.Recurrent",        "ai.tenon.RecurrentGrad"};
  const auto is_op = [&](std::string_view op) { return r.is(op); };
  if (!r.option<bool>("tf32") || std::none_of(std::begin(with_products), std::end(with_products), is_op)) return {};
  if (r.input(0).dtype() != DType::float32 || r.has_attribute(tf32_annotation)) return {};
  return annotated(r, {tf32_annotation, 1});
}

}  // namespace

// An emulated driver may not tell which context is current, and then there is none to give back.
Entered::Entered(CUcontext context, CUstream stream) : stream_(stream) {
  static const bool tells_context = driver().has("cuCtxGetCurrent");
  CUcontext current = nullptr;
  if (tells_context) CU(cuCtxGetCurrent, &current);
  if (current == context) return;
  CU(cuCtxSetCurrent, context);
  if (tells_context) callers_ = current;
}

Entered::~Entered() {
  if (callers_) TENON_IMPORT(driver, cuCtxSetCurrent)(*callers_);
}

/// What all streams of one GPU share. It lasts as long as the process.
class Gpu {
 public:
  static Gpu& numbered(int index) {
    const std::scoped_lock lock(opening_);
    return opened().try_emplace(index, index).first->second;
  }

  static std::optional<OpenGpu> only_open() {
    const std::scoped_lock lock(opening_);
    if (opened().size() != 1 || !driver().has(TENON_SPELLING(cuDeviceGetUuid))) return std::nullopt;
    const Gpu& gpu = opened().begin()->second;
    OpenGpu found{gpu.context};
    CU(cuDeviceGetUuid, &found.uuid, gpu.device_);
    return found;
  }

  explicit Gpu(int index) {
    const int count = count_gpus();
    require(index < count, "there is no number ", index, " among ", count, " NVIDIA GPUs");
    CU(cuDeviceGet, &device_, index);
    int major = 0;
    int minor = 0;
    CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_);
    CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device_);
    capability = 10 * major + minor;
    // The primary context is the one that cuBLAS, cuDNN and other frameworks in the process use.
    CU(cuDevicePrimaryCtxRetain, &context, device_);
  }

  CUmodule program(std::string_view file, DType type) {
    const std::scoped_lock lock(mutex_);
    CUmodule& found = programs_[{file, type}];
    if (found != nullptr) return found;
    const std::string image = cached_for_cuda(program_source(file, type, Dialect::cuda), capability);
    CUmodule loaded = nullptr;
    CU(cuModuleLoadData, &loaded, image.data());
    return found = loaded;
  }

  /// For a destructor, which has no one to report to.
  void clean_up(const std::function<void()>& work) const noexcept {
    try {
      const Entered entered(context);
      work();
    } catch (const Error&) {  // the driver has shut down, and freed everything
    }
  }

  template <class Status, class Handle>
  auto deleter(Status (*destroy)(Handle)) const {
    return [this, destroy](auto* handle) {
      if (handle != nullptr) clean_up([&] { destroy(reinterpret_cast<Handle>(handle)); });
    };
  }

  CUcontext context = nullptr;
  int capability = 0;

 private:
  static std::map<int, Gpu>& opened() {
    static auto* const all = new std::map<int, Gpu>;
    return *all;
  }

  static inline std::mutex opening_;
  CUdevice device_ = 0;
  std::mutex mutex_;
  std::map<std::pair<std::string_view, DType>, CUmodule> programs_;
};

std::optional<OpenGpu> only_open_gpu() { return Gpu::only_open(); }

CudaStream::CudaStream(int index) : gpu_(Gpu::numbered(index)) {
  const Entered entered(gpu_.context);
  CUstream made = nullptr;
  CU(cuStreamCreate, &made, CU_STREAM_NON_BLOCKING);
  stream_ = {made, gpu_.deleter(TENON_IMPORT(driver, cuStreamDestroy))};
  fault_memory_ = allocate_owned(sizeof(Fault));
  fault_ = {fault_memory_.get()};
  clear_fault();
}

CudaStream::~CudaStream() {
  gpu_.clean_up([&] {
    TENON_IMPORT(driver, cuStreamSynchronize)(stream_.get());
    cudnn.reset();
  });
}

Entered CudaStream::enter() const { return Entered(gpu_.context, stream_.get()); }

void* CudaStream::allocate(size_t bytes) {
  const Entered entered = enter();
  CUdeviceptr memory = 0;
  const CUresult status = TENON_IMPORT(driver, cuMemAlloc)(&memory, bytes);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    size_t available = 0;
    size_t total = 0;
    CU(cuMemGetInfo, &available, &total);
    fail("it is out of memory: ", available, " of its ", total, " bytes are free");
  }
  check(status, "cuMemAlloc");
  return reinterpret_cast<void*>(memory);
}

Owned<void*> CudaStream::allocate_owned(size_t bytes) {
  return {allocate(bytes), gpu_.deleter(TENON_IMPORT(driver, cuMemFree))};
}

void CudaStream::release(void* memory) {
  const Entered stream = enter();
  CU(cuStreamSynchronize, stream);
  CU(cuMemFree, number({memory}));
}

// The driver has staged pageable memory when this returns. Memory that a caller has pinned is read later, but before
// the run that uploads it ends, which waits for the stream.
void CudaStream::upload(const void* from, DevicePointer to, size_t bytes) {
  if (bytes > 0) CU(cuMemcpyHtoDAsync, number(to), from, bytes, enter());
}

void CudaStream::read(DevicePointer from, void* to, size_t bytes) {
  if (bytes > 0) CU(cuMemcpyDtoHAsync, to, number(from), bytes, enter());
  CU(cuStreamSynchronize, enter());
}

void CudaStream::copy(DevicePointer from, DevicePointer to, size_t bytes) {
  if (bytes > 0 && number(from) != number(to)) CU(cuMemcpyDtoDAsync, number(to), number(from), bytes, enter());
}

void* CudaStream::load(const KernelSource& kernel, DType type) {
  const Entered entered = enter();
  CUfunction function = nullptr;
  CU(cuModuleGetFunction, &function, gpu_.program(kernel.file, type), kernel.name.c_str());
  return function;
}

void CudaStream::launch(void* function, int64_t groups, std::span<const Slot> arguments) {
  std::array<void*, most_parameters> addresses{};
  std::array<void*, most_parameters> values{};
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].is_address()) addresses[i] = address(*static_cast<const DevicePointer*>(arguments[i].data));
    values[i] = arguments[i].is_address() ? &addresses[i] : const_cast<void*>(arguments[i].data);
  }
  CU(cuLaunchKernel, static_cast<CUfunction>(function), groups, 1, 1, GROUP, 1, 1, 0, enter(), values.data(), nullptr);
}

// The default mode of cuBLAS rounds float32 only for a call that asks for it.
cublasHandle_t CudaStream::blas() {
  if (blas_) return blas_.get();
  const Entered stream = enter();
  cublasHandle_t handle = nullptr;
  CUBLAS(cublasCreate, &handle);
  Owned<cublasHandle_t> made(handle, gpu_.deleter(TENON_IMPORT(cublas, cublasDestroy)));
  blas_workspace_ = allocate_owned(blas_workspace_bytes);
  CUBLAS(cublasSetStream, handle, stream);  // this resets the workspace, and so comes first
  CUBLAS(cublasSetWorkspace, handle, blas_workspace_.get(), blas_workspace_bytes);
  return (blas_ = std::move(made)).get();
}

// cuBLAS is column-major, and so sees each matrix transposed: it computes c' = b' a'.
void CudaStream::multiply(const Products& p, Array a, Array b, Array c) {
  const Entered entered = enter();
  const auto order = [](const Products::Operand& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  if (c.dtype == DType::float32 && p.rounding != Rounding::none && gpu_.capability >= ampere) {
    const float one = 1;
    const float zero = 0;
    const auto mode = p.rounding == Rounding::bf16 ? CUBLAS_COMPUTE_32F_FAST_16BF : CUBLAS_COMPUTE_32F_FAST_TF32;
    return check(rounding_gemm()(blas(), order(p.b), order(p.a), p.n, p.m, p.k, &one, address(b.pointer), CUDA_R_32F,
                                 p.b.row_stride, p.b.batch_stride, address(a.pointer), CUDA_R_32F, p.a.row_stride,
                                 p.a.batch_stride, &zero, address(c.pointer), CUDA_R_32F, p.n, p.m * p.n, p.batch, mode,
                                 CUBLAS_GEMM_DEFAULT),
                 "cublasGemmStridedBatchedEx");
  }
  const auto run = [&]<class T>(auto gemm, T one) {
    const T zero = 0;
    const auto elements = [](Array x) { return static_cast<T*>(address(x.pointer)); };
    check(gemm(blas(), order(p.b), order(p.a), p.n, p.m, p.k, &one, elements(b), p.b.row_stride, p.b.batch_stride,
               elements(a), p.a.row_stride, p.a.batch_stride, &zero, elements(c), p.n, p.m * p.n, p.batch),
          "cuBLAS's gemmStridedBatched");
  };
  if (c.dtype == DType::float32) return run(TENON_IMPORT(cublas, cublasSgemmStridedBatched), 1.0F);
  run(TENON_IMPORT(cublas, cublasDgemmStridedBatched), 1.0);
}

// Other threads may go on using CUDA while this one records, but one that waits for the whole GPU spoils the recording.
Owned<CUgraphExec> CudaStream::record(const std::function<void()>& work) {
  const Entered stream = enter();
  CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph graph = nullptr;
  const CUresult status = TENON_IMPORT(driver, cuStreamEndCapture)(stream, &graph);
  const Owned<CUgraph> owner(graph, gpu_.deleter(TENON_IMPORT(driver, cuGraphDestroy)));
  if (failure) std::rethrow_exception(failure);
  check(status, "cuStreamEndCapture");
  CUgraphExec made = nullptr;
  CU(cuGraphInstantiateWithFlags, &made, graph, 0);
  return {made, gpu_.deleter(TENON_IMPORT(driver, cuGraphExecDestroy))};
}

void CudaStream::replay(const Owned<CUgraphExec>& graph) { CU(cuGraphLaunch, graph.get(), enter()); }

const char* const device_name = "cuda";

Stream& as_stream(void* handle) { return *static_cast<CudaStream*>(handle); }

TENON_OPS(pack) {
  pack.device<CudaStream>(device_name);
  offer_counter<count_gpus>(pack);
  pack.option({"tf32", false});
  pack.rewrite("TF32", "*", Stage::layout, allow_tf32);
}

}  // namespace tenon::gpu
