// The process's worker threads. Work is offered to idle workers and taken back from any that has not begun it, so a
// worker that another process has pushed off its core holds nobody up, and callers never outnumber the cores by much.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

namespace tenon {

/// Spins until done(), and after a few microseconds lets other threads run, since what it waits for may need the core.
template <class F>
void wait_until(F done) {
  constexpr int spins_before_yielding = 1000;
  for (int spins = 0; !done(); ++spins) {
    if (spins >= spins_before_yielding) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    spins = std::min(spins, spins_before_yielding);
  }
}

/// A piece of work for one worker. Once it is made, take_back() and await() must follow.
class alignas(64) Offer {
 public:
  using Work = void (*)(void* user, Offer& offer);

  /// Looks for an idle worker from `next_worker` on, of the first `most_workers`. There may be none.
  void make(Work work, void* user, int& next_worker, int most_workers);
  /// Gives the worker a moment to begin.
  void allow_time() const;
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
  bool woke_worker_ = false;
  std::atomic<bool> done_ = false;
};

}  // namespace tenon
