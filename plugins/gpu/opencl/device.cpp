// The OpenCL back end, with CLBlast for large products. Drivers keep compiled programs on disk themselves.
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast_c.h>

#include <mutex>

#include "plugins/common/library.hpp"
#include "plugins/gpu/counter.hpp"

namespace tenon::gpu {
namespace {

const Library& opencl() {
  static const Library library("the OpenCL loader (Debian's ocl-icd-libopencl1)", {"libOpenCL.so.1"});
  return library;
}

const Library& clblast() {
  static const Library library("CLBlast (Debian's libclblast1)", {"libclblast.so.1"});
  return library;
}

void check(cl_int status, const char* function) {
  const bool exhausted = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES;
  require(status == CL_SUCCESS, function, " failed with the status ", status,
          exhausted ? ": the device is out of memory or of other resources" : "");
}

/// Calls a function that returns an object, and gives its status through its last parameter.
template <class F, class... Arguments>
auto create(const char* name, F function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  const auto made = function(arguments..., &status);
  check(status, name);
  return made;
}

#define CL(function, ...) check(TENON_IMPORT(opencl, function)(__VA_ARGS__), #function)
#define CL_CREATE(function, ...) create(#function, TENON_IMPORT(opencl, function), __VA_ARGS__)
/// A destructor has no one to report to.
#define CL_OWNED(object, release)                                     \
  {                                                                   \
    object, [](auto* owned) { TENON_IMPORT(opencl, release)(owned); } \
  }

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

/// Those of all platforms, the GPUs first.
std::vector<cl_device_id> find_devices() {
  cl_uint count = 0;
  const cl_int status = TENON_IMPORT(opencl, clGetPlatformIDs)(0, nullptr, &count);
  require(status == CL_SUCCESS && count > 0, "no OpenCL driver is installed; Debian's pocl-opencl-icd runs on any CPU");
  std::vector<cl_platform_id> platforms(count);
  CL(clGetPlatformIDs, count, platforms.data(), nullptr);
  std::vector<cl_device_id> devices;
  for (const cl_device_type type : {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ACCELERATOR, CL_DEVICE_TYPE_CPU}) {
    for (cl_platform_id platform : platforms) {
      const cl_int found = TENON_IMPORT(opencl, clGetDeviceIDs)(platform, type, 0, nullptr, &count);
      if (found == CL_DEVICE_NOT_FOUND) continue;
      check(found, "clGetDeviceIDs");
      devices.resize(devices.size() + count);
      CL(clGetDeviceIDs, platform, type, count, devices.data() + devices.size() - count, nullptr);
    }
  }
  return devices;
}

/// Those of the best kind, so that no replica is left with the CPU while the others have GPUs.
int count_best_devices() {
  const auto type_of = [](cl_device_id device) {
    cl_device_type type = 0;
    CL(clGetDeviceInfo, device, CL_DEVICE_TYPE, sizeof type, &type, nullptr);
    return type & ~cl_device_type{CL_DEVICE_TYPE_DEFAULT};
  };
  const std::vector<cl_device_id> devices = find_devices();
  const auto is_best = [&](cl_device_id device) { return type_of(device) == type_of(devices[0]); };
  return static_cast<int>(std::count_if(devices.begin(), devices.end(), is_best));
}

/// What all streams of one device share. It lasts as long as the process.
class Device {
 public:
  static Device& numbered(int index) {
    static std::mutex mutex;
    static auto* const opened = new std::map<int, Device>;
    const std::scoped_lock lock(mutex);
    return opened->try_emplace(index, index).first->second;
  }

  explicit Device(int index) {
    const std::vector<cl_device_id> devices = find_devices();
    require(index < std::ssize(devices), "there is no number ", index, " among ", devices.size(), " OpenCL devices");
    id = devices[index];
    require(info<cl_device_fp_config>(CL_DEVICE_DOUBLE_FP_CONFIG) != 0, "it lacks float64, which the kernels need");
    const auto group = info<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE);
    require(group >= GROUP, "its work-groups have up to ", group, " items, but the kernels need ", +GROUP);
    context = CL_CREATE(clCreateContext, nullptr, 1, &id, nullptr, nullptr);
  }

  template <class T>
  T info(cl_device_info name) const {
    T value{};
    CL(clGetDeviceInfo, id, name, sizeof value, &value, nullptr);
    return value;
  }

  cl_program program(std::string_view file, DType type) {
    const std::scoped_lock lock(mutex_);
    cl_program& found = programs_[{file, type}];
    if (found == nullptr) found = build(program_source(file, type, Dialect::opencl));
    return found;
  }

  cl_device_id id = nullptr;
  cl_context context = nullptr;

 private:
  cl_program build(const std::string& source) const {
    const char* start = source.c_str();
    Owned<cl_program> made CL_OWNED(CL_CREATE(clCreateProgramWithSource, context, 1, &start, nullptr),
                                    clReleaseProgram);
    // Unless asked, OpenCL lets a float32 quotient be 2.5 ulp off, so that Floor(6 / 3) could be 1.
    const bool rounds =
        (info<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    const std::string options = text("-cl-std=CL1.2 -w", rounds ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
    const cl_int status = TENON_IMPORT(opencl, clBuildProgram)(made.get(), 1, &id, options.c_str(), nullptr, nullptr);
    if (status == CL_SUCCESS) return made.release();
    size_t length = 0;
    CL(clGetProgramBuildInfo, made.get(), id, CL_PROGRAM_BUILD_LOG, 0, nullptr, &length);
    std::string log(length, '\0');
    CL(clGetProgramBuildInfo, made.get(), id, CL_PROGRAM_BUILD_LOG, length, log.data(), nullptr);
    fail("clBuildProgram failed with the status ", status, ": ", log.c_str());
  }

  std::mutex mutex_;
  std::map<std::pair<std::string_view, DType>, cl_program> programs_;
};

cl_mem buffer(DevicePointer pointer) { return static_cast<cl_mem>(pointer.memory); }

class OpenClStream final : public Stream {
 public:
  explicit OpenClStream(int index)
      : device_(Device::numbered(index)),
        queue_ CL_OWNED(CL_CREATE(clCreateCommandQueue, device_.context, device_.id, 0), clReleaseCommandQueue),
        fault_buffer_ CL_OWNED(static_cast<cl_mem>(allocate(sizeof(Fault))), clReleaseMemObject) {
    fault_ = {fault_buffer_.get()};
    clear_fault();
  }
  ~OpenClStream() override { TENON_IMPORT(opencl, clFinish)(queue_.get()); }

  void* allocate(size_t bytes) const {
    const auto largest = device_.info<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    require(bytes <= largest, "it is out of memory: it gives at most ", largest, " bytes at once, of ",
            device_.info<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE));
    return CL_CREATE(clCreateBuffer, device_.context, CL_MEM_READ_WRITE, bytes, nullptr);
  }
  static void release(void* memory) { CL(clReleaseMemObject, static_cast<cl_mem>(memory)); }

  void upload(const void* from, DevicePointer to, size_t bytes) override {
    if (bytes == 0) return;
    CL(clEnqueueWriteBuffer, queue_.get(), buffer(to), CL_TRUE, to.offset, bytes, from, 0, nullptr, nullptr);
  }

  void copy(DevicePointer from, DevicePointer to, size_t bytes) override {
    if (bytes == 0 || (from.memory == to.memory && from.offset == to.offset)) return;
    CL(clEnqueueCopyBuffer, queue_.get(), buffer(from), buffer(to), from.offset, to.offset, bytes, 0, nullptr, nullptr);
  }

  void launch(void* function, int64_t groups, std::span<const Slot> arguments) override {
    auto* const kernel = static_cast<cl_kernel>(function);
    cl_uint index = 0;
    auto offset_index = static_cast<cl_uint>(arguments.size());
    for (const Slot& slot : arguments) {
      if (!slot.is_address()) {
        CL(clSetKernelArg, kernel, index++, slot.bytes, slot.data);
        continue;
      }
      const auto& [memory, offset] = *static_cast<const DevicePointer*>(slot.data);
      CL(clSetKernelArg, kernel, index++, sizeof memory, &memory);
      if (slot.kind == Parameter::Kind::pointer) CL(clSetKernelArg, kernel, offset_index++, sizeof offset, &offset);
    }
    const size_t group = GROUP;
    const size_t items = groups * group;
    CL(clEnqueueNDRangeKernel, queue_.get(), kernel, 1, nullptr, &items, &group, 0, nullptr, nullptr);
  }

  void multiply(const Products& p, Array a, Array b, Array c) override {
    const auto extent = [&](const Products::Operand& x, int64_t rows, int64_t columns) {
      if (x.transposed) std::swap(rows, columns);
      return (p.batch - 1) * x.batch_stride + (rows - 1) * x.row_stride + columns;
    };
    const Reachable left = reachable(a, extent(p.a, p.m, p.k));
    const Reachable right = reachable(b, extent(p.b, p.k, p.n));
    const Reachable result = reachable(c, p.batch * p.m * p.n);
    copy(a.pointer, left.array.pointer, left.bytes);
    copy(b.pointer, right.array.pointer, right.bytes);
    const auto run = [&]<class T>(T, auto gemm, auto gemm_batched) {
      multiply_with<T>(gemm, gemm_batched, p, left.array, right.array, result.array);
    };
    if (c.dtype == DType::float32) {
      run(float{}, TENON_IMPORT(clblast, CLBlastSgemm), TENON_IMPORT(clblast, CLBlastSgemmBatched));
    } else {
      run(double{}, TENON_IMPORT(clblast, CLBlastDgemm), TENON_IMPORT(clblast, CLBlastDgemmBatched));
    }
    copy(result.array.pointer, c.pointer, result.bytes);
  }

 private:
  struct Reachable {
    Array array;
    size_t bytes;
    Owned<cl_mem> spare;  ///< the driver keeps it until the work that uses it is done
  };

  /// CLBlast's kernels count a buffer's elements in 32 bits. Those that lie deeper in an arena get a buffer of their
  /// own.
  Reachable reachable(Array x, int64_t count) const {
    const int64_t element = size_of(x.dtype);
    const auto bytes = static_cast<size_t>(count * element);
    const bool is_near = (x.pointer.offset + bytes) / element <= INT32_MAX;
    auto* const spare = is_near ? nullptr : static_cast<cl_mem>(allocate(bytes));
    return {is_near ? x : Array({spare}, x.dtype), bytes, CL_OWNED(spare, clReleaseMemObject)};
  }

  // CLBlast's GemmStridedBatched would suit, but it ignores offsets and strides above a size that depends on the
  // device.
  template <class T>
  void multiply_with(auto gemm, auto gemm_batched, const Products& p, Array a, Array b, Array c) {
    const auto order = [](const Products::Operand& x) {
      return x.transposed ? CLBlastTransposeYes : CLBlastTransposeNo;
    };
    const auto starts = [&](Array x, int64_t batch_stride) {
      std::vector<size_t> found(p.batch);
      for (int64_t i = 0; i < p.batch; ++i) found[i] = x.pointer.offset / sizeof(T) + i * batch_stride;
      return found;
    };
    const std::vector<size_t> a_starts = starts(a, p.a.batch_stride);
    const std::vector<size_t> b_starts = starts(b, p.b.batch_stride);
    const std::vector<size_t> c_starts = starts(c, p.m * p.n);
    cl_command_queue queue = queue_.get();
    if (p.batch == 1) {
      return check(gemm(CLBlastLayoutRowMajor, order(p.a), order(p.b), p.m, p.n, p.k, 1, buffer(a.pointer), a_starts[0],
                        p.a.row_stride, buffer(b.pointer), b_starts[0], p.b.row_stride, 0, buffer(c.pointer),
                        c_starts[0], p.n, &queue, nullptr),
                   "CLBlast's Gemm");
    }
    const std::vector<T> ones(p.batch, 1);
    const std::vector<T> zeros(p.batch, 0);
    check(gemm_batched(CLBlastLayoutRowMajor, order(p.a), order(p.b), p.m, p.n, p.k, ones.data(), buffer(a.pointer),
                       a_starts.data(), p.a.row_stride, buffer(b.pointer), b_starts.data(), p.b.row_stride,
                       zeros.data(), buffer(c.pointer), c_starts.data(), p.n, p.batch, &queue, nullptr),
          "CLBlast's GemmBatched");
  }

  void* load(const KernelSource& kernel, DType type) override {
    cl_program program = device_.program(kernel.file, type);
    kernels_.push_back(CL_OWNED(CL_CREATE(clCreateKernel, program, kernel.name.c_str()), clReleaseKernel));
    // A kernel that takes many registers may allow fewer items than its device does.
    size_t group = 0;
    CL(clGetKernelWorkGroupInfo, kernels_.back().get(), device_.id, CL_KERNEL_WORK_GROUP_SIZE, sizeof group, &group,
       nullptr);
    require(group >= GROUP, "the device runs the kernel ", kernel.name, " in work-groups of up to ", group,
            " items, but it needs ", +GROUP);
    return kernels_.back().get();
  }

  void read(DevicePointer from, void* to, size_t bytes) override {
    if (bytes == 0) return;
    CL(clEnqueueReadBuffer, queue_.get(), buffer(from), CL_TRUE, from.offset, bytes, to, 0, nullptr, nullptr);
  }

  Device& device_;
  Owned<cl_command_queue> queue_;
  Owned<cl_mem> fault_buffer_;
  std::vector<Owned<cl_kernel>> kernels_;
};

}  // namespace

const char* const device_name = "opencl";

Stream& as_stream(void* handle) { return *static_cast<OpenClStream*>(handle); }

TENON_OPS(pack) {
  pack.device<OpenClStream>(device_name);
  offer_counter<count_best_devices>(pack);
}

}  // namespace tenon::gpu
