// The threads that kernels get.
#pragma once

#include <cstdint>
#include <functional>

namespace tenon {

inline constexpr int max_threads = 1024;

/// The cores that this process may use, by its affinity and its container's quota.
int available_threads();
/// The threads that a setting stands for: itself, or for 0 those that are available.
int threads_for(int setting);

/// While it lives, kernels that this thread calls get `threads` threads, and flush denormal results to zero.
class ThreadScope {
 public:
  explicit ThreadScope(int threads);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

 private:
  int outer_threads_;
  unsigned long outer_float_mode_;
};

/// From now on parallel_for splits even the shortest range, so that checks reach a kernel's threads with small inputs.
void ignore_grains();

/// The parallel_for that kernels have, for the runtime's own work.
void share_work(int64_t count, int64_t grain, const std::function<void(int64_t begin, int64_t end)>& body);

}  // namespace tenon
