// What the programs of a session with `memory_limit` share.
#pragma once

#include <unistd.h>

#include <mutex>

#include "core/tensor/memory.hpp"
#include "tenon/tensor.hpp"

namespace tenon {

/// The memory in which plans place their values.
struct Arenas {
  Tensor host;
  Tensor device;
  Tensor parked;       ///< on the host, and for a session on the CPU in a mapped file
  int generation = 0;  ///< counts how often any has moved
};

/// A smaller value is not worth keeping outside a limit.
inline constexpr size_t least_outside_bytes = size_t{64} << 10;

/// The programs take turns on one set of arenas, so the limit holds for all of them together.
struct MemoryLimit {
  MemoryLimit(size_t most_bytes, bool on_cpu) : bytes(most_bytes), is_on_cpu(on_cpu) {}

  size_t bytes;
  bool is_on_cpu;  ///< so what lies outside it is in mapped files
  std::mutex turn;
  Arenas arenas;
  pid_t process = getpid();
};

/// For where weights and other lasting tensors are made. `limit` may be null.
inline MappingScope outside_of(const std::shared_ptr<MemoryLimit>& limit) {
  return MappingScope(limit && limit->is_on_cpu ? least_outside_bytes : MappingScope::never);
}

/// A plan needs more than the limit. None of it has run.
struct OverLimit : Error {
  using Error::Error;
};

}  // namespace tenon
