// NCCL among the processes of one host, through shared memory.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tests/gpu/stand_in/gpu.hpp"

using namespace stand_in;

struct ncclComm {
  static constexpr int most_members = 4;
  static constexpr size_t piece_bytes = size_t{64} << 10;

  struct Shared {
    std::atomic<long> arrivals;
    char pieces[most_members][piece_bytes];
  };

  void meet() {
    ++shared->arrivals;
    for (expected += members; shared->arrivals < expected;) usleep(100);
  }

  /// Each member's elements, one after another.
  template <class T>
  std::vector<T> gather(const T* own, size_t count) {
    std::vector<T> all(members * count);
    for (size_t first = 0; first < count; first += piece_bytes / sizeof(T)) {
      const size_t bytes = std::min(piece_bytes, (count - first) * sizeof(T));
      std::memcpy(shared->pieces[rank], own + first, bytes);
      meet();
      for (int other = 0; other < members; ++other)
        std::memcpy(&all[other * count + first], shared->pieces[other], bytes);
      meet();
    }
    return all;
  }

  Shared* shared;
  CUcontext context;
  int members;
  int rank;
  long expected = 0;
};

namespace {

/// Calls work(T{}). A GPU would go on by itself while the host waits for another process, so this does not put it off.
template <class F>
ncclResult_t transfer(const char* name, ncclComm_t comm, ncclDataType_t type, cudaStream_t stream, F work) {
  expect(comm->context == current_context(), "the communicator's context is current");
  expect(type == ncclFloat32 || type == ncclFloat64, "the stand-in knows two types");
  tally(name);
  enqueue(stream, [=] { type == ncclFloat32 ? work(float{}) : work(double{}); });
  cuStreamSynchronize(stream);
  return ncclSuccess;
}

/// Gives `to` the elements [first, first + count) of the members' sum.
template <class T>
void sum(ncclComm_t comm, const void* from, size_t whole, void* to, size_t first, size_t count) {
  const std::vector<T> all = comm->gather(on_host<T>(from, whole), whole);
  T* sums = on_host<T>(to, count);
  std::fill_n(sums, count, 0);
  for (int member = 0; member < comm->members; ++member) {
    for (size_t i = 0; i < count; ++i) sums[i] += all[member * whole + first + i];
  }
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t) { return "an error of the stand-in"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  if (is_set("STAND_IN_NCCL_FAILS")) return ncclSystemError;
  std::snprintf(id->internal, sizeof id->internal, "/stand-in-nccl-%d-%d", getpid(), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int members, ncclUniqueId id, int rank) {
  expect(current_context() != nullptr && members <= ncclComm::most_members, "it has a context, and few members");
  const int file = shm_open(id.internal, O_CREAT | O_RDWR, S_IRUSR | S_IWUSR);
  if (ftruncate(file, sizeof(ncclComm::Shared)) != 0) return ncclSystemError;
  void* shared = mmap(nullptr, sizeof(ncclComm::Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *made = new ncclComm{static_cast<ncclComm::Shared*>(shared), current_context(), members, rank};
  const int own = current_context()->device;
  const std::vector<int> devices = (*made)->gather(&own, 1);
  shm_unlink(id.internal);
  expect(std::count(devices.begin(), devices.end(), own) == 1, "no two members share a GPU");
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  expect(op == ncclSum, "the stand-in only sums");
  return transfer("ncclAllReduce", comm, type, stream, [=]<class T>(T) { sum<T>(comm, from, count, to, 0, count); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  expect(op == ncclSum, "the stand-in only sums");
  return transfer("ncclReduceScatter", comm, type, stream,
                  [=]<class T>(T) { sum<T>(comm, from, count * comm->members, to, count * comm->rank, count); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return transfer("ncclAllGather", comm, type, stream, [=]<class T>(T) {
    const std::vector<T> all = comm->gather(on_host<T>(from, count), count);
    std::copy(all.begin(), all.end(), on_host<T>(to, all.size()));
  });
}
