// The driver: contexts, memory, streams, launches and graphs.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <climits>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>

#include "tests/gpu/stand_in/gpu.hpp"

struct CUstream_st {
  CUcontext context;
  stand_in::Work pending;
  std::optional<stand_in::Work> captured;
  bool is_spoiled = false;
};

struct CUgraph_st {
  stand_in::Work work;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUfunc_st {
  const stand_in::Entry* entry;
  std::string name;
  CUcontext context;
};

namespace stand_in {
namespace {

constexpr size_t memory_bytes = size_t{2} << 30;
constexpr size_t allocation_alignment = 256;
/// No address of the host has this bit.
constexpr uintptr_t device_bit = uintptr_t{1} << 60;

CUctx_st primary_contexts[] = {{0}, {1}};
thread_local CUcontext current = nullptr;
thread_local CUstream capturing = nullptr;

auto& allocations = *new std::map<uintptr_t, size_t>;
auto& counters = *new std::map<std::string, long>;

[[gnu::destructor]] void write_counters() {
  const char* folder = std::getenv("STAND_IN_COUNTERS");
  if (folder == nullptr || counters.empty()) return;
  std::ofstream file(std::string(folder) + "/" + std::to_string(getpid()));
  for (const auto& [name, count] : counters) file << name << ": " << count << "\n";
}

void drain(CUstream stream) {
  for (const auto& work : stream->pending) work();
  stream->pending.clear();
}

CUresult submit(CUstream stream, std::function<void()> work, const char* function = __builtin_FUNCTION()) {
  return enqueue(stream, std::move(work), function) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

void* bytes_at(CUdeviceptr address, size_t bytes) { return host_address(reinterpret_cast<void*>(address), bytes); }

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

void expect(bool is_kept, const char* rule, const char* function) {
  if (is_kept) return;
  std::fprintf(stderr, "%s breaks a rule of CUDA's: %s\n", function, rule);
  std::abort();
}

CUcontext current_context() { return current; }
bool is_capturing() { return capturing != nullptr; }

std::unique_lock<std::recursive_mutex> take_turn() {
  static auto* const mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

bool enqueue(CUstream stream, std::function<void()> work, const char* function) {
  const auto turn = take_turn();
  expect(stream->context == current_context(), "the stream's context is current", function);
  if (stream->captured && is_set("STAND_IN_SPOILS_CAPTURES")) stream->is_spoiled = true;
  (stream->captured ? *stream->captured : stream->pending).push_back(std::move(work));
  return !stream->is_spoiled;
}

void* host_address(const void* address, size_t bytes) {
  if (address == nullptr && bytes == 0) return nullptr;
  const uintptr_t start = reinterpret_cast<uintptr_t>(address) ^ device_bit;
  auto found = allocations.upper_bound(start);
  const bool is_inside = found-- != allocations.begin() && start + bytes <= found->first + found->second;
  expect(is_inside, "an operand lies in an allocation");
  return reinterpret_cast<void*>(start);
}

float rounded(float x, int fraction_bits) {
  const uint32_t unit = uint32_t{1} << (float32_bits - fraction_bits);
  const auto bits = std::bit_cast<uint32_t>(x);
  if (unit == 1 || x != x) return x;
  return std::bit_cast<float>((bits + unit / 2 - 1 + bits / unit % 2) / unit * unit);
}

void tally(const std::string& name, long amount) {
  const auto turn = take_turn();
  counters[name] += amount;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" long stand_in_counter(const char* name) { return counters.contains(name) ? counters.at(name) : 0; }

// ---- Devices and contexts

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** words) {
  *words = "an error of the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = std::size(primary_contexts);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>(device)}};
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  tally("gpu " + std::to_string(device));
  *context = &primary_contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

// ---- Memory

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  *available = *total = memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* made, size_t bytes) {
  const auto turn = take_turn();
  expect(current_context() != nullptr && bytes > 0 && !is_capturing(), "it has a context, a size and no capture");
  if (bytes > memory_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t used = round_up(bytes, allocation_alignment);
  const size_t pages = round_up(used, getpagesize());
  auto* start = static_cast<char*>(mmap(nullptr, pages + getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start, pages, PROT_READ | PROT_WRITE);
  start += pages - used;
  // Filling more would take most of the tests' time.
  std::memset(start, 0xFF, std::min(used, size_t{4} << 20));
  allocations[reinterpret_cast<uintptr_t>(start)] = bytes;
  *made = reinterpret_cast<uintptr_t>(start) ^ device_bit;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const auto turn = take_turn();
  const auto freed = allocations.extract(address ^ device_bit);
  expect(current_context() != nullptr && freed && !is_capturing(), "it has a context, an allocation and no capture");
  const size_t lead = freed.key() % getpagesize();
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  mmap(reinterpret_cast<void*>(freed.key() - lead), lead + freed.mapped(), PROT_NONE, flags, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  expect(!stream->captured, "a graph does not read pageable memory");
  tally("uploaded bytes", static_cast<long>(bytes));
  const std::string staged(static_cast<const char*>(from), bytes);
  return submit(stream, [=] { std::memcpy(bytes_at(to, bytes), staged.data(), bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  expect(!stream->captured, "a graph does not write pageable memory");
  tally("downloaded bytes", static_cast<long>(bytes));
  return submit(stream, [=] { std::memcpy(to, bytes_at(from, bytes), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  expect(to + bytes <= from || from + bytes <= to, "the two ranges do not overlap");
  return submit(stream, [=] { std::memcpy(bytes_at(to, bytes), bytes_at(from, bytes), bytes); });
}

// ---- Streams and graphs

CUresult cuStreamCreate(CUstream* made, unsigned) {
  expect(current_context() != nullptr, "a context is current");
  *made = new CUstream_st{current_context()};
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const auto turn = take_turn();
  expect(stream->context == current_context() && !stream->captured, "its context is current, and it is not capturing");
  drain(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  cuStreamSynchronize(stream);
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  expect(stream->context == current_context() && !stream->captured, "its context is current, and it is not capturing");
  tally("captures");
  stream->captured.emplace();
  capturing = stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  expect(capturing == stream && stream->captured, "a capture ends on the thread where it began");
  capturing = nullptr;
  *graph = stream->is_spoiled ? nullptr : new CUgraph_st{std::move(*stream->captured)};
  stream->captured.reset();
  stream->is_spoiled = false;
  return *graph != nullptr ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  *made = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  tally("replays");
  for (const auto& work : graph->work) enqueue(stream, work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  delete graph;
  return CUDA_SUCCESS;
}

// ---- Kernels

// The file stays open, since the loader tells libraries apart by their paths.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  expect(current_context() != nullptr, "a context is current");
  ssize_t length = 0;
  std::memcpy(&length, image, sizeof length);
  const int file = memfd_create("kernels", MFD_CLOEXEC);
  if (write(file, static_cast<const char*>(image) + sizeof length, length) != length) return CUDA_ERROR_OUT_OF_MEMORY;
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return CUDA_ERROR_INVALID_IMAGE;
  *static_cast<Lane**>(dlsym(library, "running_lane")) = &lane();
  *module = static_cast<CUmodule>(library);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto* entry = static_cast<const Entry*>(dlsym(module, (std::string("entry_") + name).c_str()));
  if (entry == nullptr) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{entry, name, current_context()};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned, unsigned, unsigned items, unsigned, unsigned,
                        unsigned, CUstream stream, void** given, void**) {
  expect(function->context == current_context(), "the kernel's context is current");
  expect(groups >= 1 && groups <= INT_MAX && items >= 1, "the grid is not empty, and has under 2^31 groups");
  tally("kernel " + function->name);
  const Entry* entry = function->entry;
  std::vector<std::string> values(entry->parameters);
  for (int i = 0; i < entry->parameters; ++i) values[i].assign(static_cast<const char*>(given[i]), entry->sizes[i]);
  return submit(stream, [=]() mutable {
    void* arguments[most_parameters];
    void* pointers[most_parameters];
    for (int i = 0; i < entry->parameters; ++i) {
      if (entry->is_pointer[i]) pointers[i] = host_address(*reinterpret_cast<void**>(values[i].data()), 0);
      arguments[i] = entry->is_pointer[i] ? static_cast<void*>(&pointers[i]) : values[i].data();
    }
    run_grid(*entry, groups, items, arguments);
  });
}
