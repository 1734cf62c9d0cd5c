#include "core/run/threads.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <thread>
#include <utility>

#include "core/packs/host.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

struct TenonTeam {
  bool alone = true;
  std::atomic<bool> failed = false;
  std::string error;  // the first
  alignas(64) std::atomic<int> waiting = 0;
  alignas(64) std::atomic<unsigned> generation = 0;
};

namespace tenon {
namespace {

#if defined(__x86_64__)
constexpr unsigned long flush_to_zero = _MM_FLUSH_ZERO_ON;
unsigned long float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned long mode) { _mm_setcsr(mode); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr unsigned long flush_to_zero = 1UL << 24;
unsigned long float_mode() {
  unsigned long mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(unsigned long mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr unsigned long flush_to_zero = 0;
unsigned long float_mode() { return 0; }
void set_float_mode(unsigned long /*mode*/) {}
void relax() {}
#endif

// A member that has lost its core to another process will not arrive soon, so the others give theirs up.
constexpr int spins_before_yielding = 1000;

thread_local int thread_limit = 1;

/// Runs member(team, thread) on up to `threads` threads, and reports the first failure.
template <class F>
TenonStatus run_region(int threads, F member) {
  TenonTeam team{threads <= 1};
  if (team.alone) {
    const int outer = std::exchange(thread_limit, 1);
    const TenonStatus status = member(team, 0, 1);
    thread_limit = outer;
    return status;
  }
#pragma omp parallel num_threads(threads)
  {
    const ThreadScope scope(1);
    if (member(team, omp_get_thread_num(), omp_get_num_threads()) != TENON_OK && !team.failed.exchange(true)) {
      team.error = host().error();
    }
  }
  return team.failed ? host().fail(team.error.c_str()) : TENON_OK;
}

TenonStatus parallel_for(int64_t count, int64_t grain, TenonStatus (*body)(void*, int64_t, int64_t, int32_t),
                         void* user) {
  if (count <= 0) return TENON_OK;
  const auto threads = static_cast<int>(std::min<int64_t>(thread_limit, count / std::max<int64_t>(grain, 1)));
  // One range leaves the threads to whatever the body calls.
  if (threads <= 1) return body(user, 0, count, 0);
  return run_region(threads, [&](TenonTeam& /*team*/, int thread, int size) {
    const auto start = [&](int64_t part) { return count / size * part + std::min(part, count % size); };
    return body(user, start(thread), start(thread + 1), thread);
  });
}

TenonStatus run_team(int32_t limit, TenonStatus (*body)(void*, TenonTeam*, int32_t, int32_t), void* user) {
  return run_region(std::min(limit, thread_limit),
                    [&](TenonTeam& team, int thread, int size) { return body(user, &team, thread, size); });
}

TenonStatus barrier(TenonTeam* team) {
  const int size = team->alone ? 1 : omp_get_num_threads();
  const unsigned generation = team->generation.load(std::memory_order_acquire);
  if (team->waiting.fetch_add(1, std::memory_order_acq_rel) + 1 == size) {
    team->waiting.store(0, std::memory_order_relaxed);
    team->generation.store(generation + 1, std::memory_order_release);
    return TENON_OK;
  }
  for (int spins = 0; team->generation.load(std::memory_order_acquire) == generation;) {
    if (spins < spins_before_yielding) {
      ++spins;
      relax();
    } else {
      if (team->failed) return host().fail("another thread of the team failed");
      std::this_thread::yield();
    }
  }
  return TENON_OK;
}

}  // namespace

int available_threads() { return omp_get_num_procs(); }

ThreadScope::ThreadScope(int threads)
    : outer_threads_(std::exchange(thread_limit, threads)), outer_float_mode_(float_mode()) {
  if (omp_in_parallel() == 0 && omp_get_max_threads() != threads) {
    outer_openmp_threads_ = omp_get_max_threads();
    omp_set_num_threads(threads);
  }
  if ((outer_float_mode_ & flush_to_zero) == 0) set_float_mode(outer_float_mode_ | flush_to_zero);
}

ThreadScope::~ThreadScope() {
  if ((outer_float_mode_ & flush_to_zero) == 0) set_float_mode(outer_float_mode_);
  if (outer_openmp_threads_ != 0) omp_set_num_threads(outer_openmp_threads_);
  thread_limit = outer_threads_;
}

void serve_threads(TenonHost& table) {
  table.thread_count = [] { return thread_limit; };
  table.parallel_for = parallel_for;
  table.team = run_team;
  table.barrier = barrier;
}

}  // namespace tenon
