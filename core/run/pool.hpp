// The process's worker threads. Work is offered to idle workers and taken back from any that has not begun it, so a
// worker that another process has pushed off its core holds nobody up, and callers never outnumber the cores by much.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tenon {

/// Spins until done(), or returns false once `limit` has passed. After a while it lets other threads run, since what
/// it waits for may need this core; but not at once, since a busy neighbour would keep the core for milliseconds.
template <class F>
bool wait_until(F done, std::chrono::nanoseconds limit = std::chrono::hours(24 * 365)) {
  constexpr std::chrono::microseconds before_yielding(500);
  constexpr int spins_per_look = 32;  // at the clock
  std::chrono::steady_clock::time_point start;
  for (bool is_first = true;; is_first = false) {
    for (int spin = 0; spin < spins_per_look; ++spin) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    const auto now = std::chrono::steady_clock::now();
    if (is_first) start = now;
    if (now - start > limit) return false;
    if (now - start > before_yielding) std::this_thread::yield();
  }
}

/// A piece of work for one worker. Once it is made, take_back() and await() must follow.
class alignas(64) Offer {
 public:
  using Work = void (*)(void* user, Offer& offer);

  /// Looks for an idle worker from `next_worker` on, of the first `most_workers`. There may be none.
  void make(Work work, void* user, int& next_worker, int most_workers);
  /// Waits for the worker to begin, but not past the deadline.
  void allow_time(std::chrono::steady_clock::time_point deadline) const;
  /// True if no worker has begun it, and now none will.
  bool take_back();
  /// After take_back(): waits for a worker that had begun.
  void await() const {
    wait_until([&] { return done_.load(std::memory_order_acquire); });
  }

  int index = 0;  ///< for the work's own use

 private:
  friend class Worker;

  Work work_ = nullptr;
  void* user_ = nullptr;
  class Worker* worker_ = nullptr;
  std::atomic<bool> done_ = false;
};

}  // namespace tenon
