#include "core/run/pool.hpp"

#include <pthread.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <system_error>

#include "tenon/support/threads.hpp"

namespace tenon {

using namespace std::chrono_literals;

class alignas(64) Worker {
 public:
  /// Null if the system allows no more threads.
  static Worker* get(int number) {
    if (Worker* known = workers_[number].load(std::memory_order_acquire)) return known;
    [[maybe_unused]] static const int is_ready_to_fork =
        pthread_atfork([] { mutex_.lock(); }, [] { mutex_.unlock(); }, forget_all);
    const std::lock_guard lock(mutex_);
    if (workers_[number] != nullptr) return workers_[number];
    auto made = std::make_unique<Worker>();
    try {
      std::thread(&Worker::serve, made.get()).detach();
    } catch (const std::system_error&) {
      return nullptr;
    }
    return workers_[number] = made.release();
  }

  bool post(Offer& offer) {
    Offer* none = nullptr;
    if (!mailbox_.compare_exchange_strong(none, &offer)) return false;
    if (asleep_.load() != 0 && asleep_.exchange(0) != 0) asleep_.notify_one();
    return true;
  }

  bool holds(const Offer& offer) const { return mailbox_.load(std::memory_order_relaxed) == &offer; }

  bool withdraw(Offer& offer) {
    Offer* expected = &offer;
    return holds(offer) && mailbox_.compare_exchange_strong(expected, nullptr);
  }

 private:
  /// A forked child has none of the threads, and starts its own.
  static void forget_all() {
    for (std::atomic<Worker*>& worker : workers_) worker = nullptr;
    mutex_.unlock();
  }

  [[noreturn]] void serve() {
    // Long enough to stay awake between the calls of a busy caller, whose own work may be serial for a while.
    constexpr auto awake = 2ms;
    const ThreadScope scope(1);
    while (true) {
      Offer* offer = nullptr;
      if (!wait_until([&] { return (offer = mailbox_.load(std::memory_order_relaxed)) != nullptr; }, awake)) {
        asleep_.store(1);
        if (mailbox_.load() == nullptr) asleep_.wait(1);
        asleep_.store(0);
      } else if (mailbox_.compare_exchange_strong(offer, &busy_)) {
        offer->work_(offer->user_, *offer);
        mailbox_.store(nullptr, std::memory_order_release);
        offer->done_.store(true, std::memory_order_release);
      }
    }
  }

  static inline std::atomic<Worker*> workers_[max_threads];
  static inline std::mutex mutex_;
  static inline Offer busy_;
  std::atomic<Offer*> mailbox_ = nullptr;
  std::atomic<int> asleep_ = 0;
};

void Offer::make(Work work, void* user, int& next_worker, int most_workers) {
  work_ = work;
  user_ = user;
  done_.store(false, std::memory_order_relaxed);
  while (next_worker < most_workers) {
    worker_ = Worker::get(next_worker++);
    if (worker_ != nullptr && worker_->post(*this)) return;
  }
  worker_ = nullptr;
}

void Offer::allow_time(std::chrono::steady_clock::time_point deadline) const {
  if (worker_ == nullptr) return;
  wait_until([&] { return !worker_->holds(*this); }, deadline - std::chrono::steady_clock::now());
}

bool Offer::take_back() {
  if (worker_ != nullptr && !worker_->withdraw(*this)) return false;
  done_.store(true, std::memory_order_relaxed);
  return true;
}

}  // namespace tenon
