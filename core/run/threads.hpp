// The threads that kernels get. They are OpenMP's, so that a library which uses OpenMP itself shares the one pool.
#pragma once

namespace tenon {

/// The cores that this process may use.
int available_threads();

/// While it lives, kernels that this thread calls get `threads` threads, and flush denormal results to zero.
class ThreadScope {
 public:
  explicit ThreadScope(int threads);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

 private:
  int outer_threads_;
  int outer_openmp_threads_ = 0;
  unsigned long outer_float_mode_;
};

}  // namespace tenon
