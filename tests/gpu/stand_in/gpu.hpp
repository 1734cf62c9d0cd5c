// A stand-in for NVIDIA's libraries, which runs on the CPU and holds its caller to their documented rules.
//
// Work waits in its stream until the host does. A graph keeps the arguments that it was recorded with. The host cannot
// read a device's address; memory starts as NaN, ends at a page that faults, and is never used twice. Groups and items
// run in a shuffled order. docs/devices.md lists the environment variables that make it misbehave as a GPU may.
#pragma once

#include <cuda.h>

#include <cstdlib>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "tests/gpu/stand_in/entry.hpp"

namespace stand_in {

using Work = std::vector<std::function<void()>>;

/// Ends the process unless a rule is kept, since a caller might swallow an error.
void expect(bool is_kept, const char* rule, const char* function = __builtin_FUNCTION());

/// The calling thread's; null if it has none.
CUcontext current_context();

/// All GPUs serve one call at a time.
[[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn();

/// Adds work to a stream of the current context, or to its capture. It is refused if that capture is spoiled.
bool enqueue(CUstream stream, std::function<void()> work, const char* function = __builtin_FUNCTION());
bool is_capturing();

/// Where the host has these bytes of a GPU's memory, which must lie in one allocation.
void* host_address(const void* address, size_t bytes);

template <class T>
T* on_host(const void* address, size_t count) {
  return static_cast<T*>(host_address(address, count * sizeof(T)));
}

/// The nearest number with that many bits after the point, of float32's 23.
float rounded(float x, int fraction_bits);
inline constexpr int tf32_bits = 10;
inline constexpr int bf16_bits = 7;
inline constexpr int float32_bits = 23;

/// Adds to a counter that tests can read.
void tally(const std::string& name, long amount = 1);

inline bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

/// Of all programs.
Lane& lane();
void run_grid(const Entry& kernel, unsigned groups, unsigned items, void** arguments);

}  // namespace stand_in

struct CUctx_st {
  int device;
};
