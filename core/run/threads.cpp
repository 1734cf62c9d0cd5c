#include "tenon/support/threads.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include "core/packs/host.hpp"
#include "core/run/pool.hpp"
#include "core/support/limits.hpp"
#include "tenon/sdk/error.hpp"
#include "tenon/trial.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

/// The threads of one parallel_for or team.
struct TenonTeam {
  /// Keeps the first failure.
  void report(TenonStatus status) {
    if (status != TENON_OK && !failed.exchange(true)) error = tenon::last_error();
  }
  TenonStatus status() const { return failed ? tenon::set_error(error.c_str()) : TENON_OK; }

  std::atomic<int> size = 0;  // 0 until the members are known
  std::atomic<bool> failed = false;
  std::string error;
  tenon::Conductor* conductor = nullptr;
  alignas(64) std::atomic<int> waiting = 0;
  std::atomic<int> latest_core = -1;  // of the member that came to the barrier most recently
  alignas(64) std::atomic<unsigned> generation = 0;
  std::atomic<bool> crowded = false;  // two members came to the last barrier on one core
};

namespace tenon {
namespace {

#if defined(__x86_64__)
constexpr unsigned long flush_to_zero = _MM_FLUSH_ZERO_ON;
unsigned long float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned long mode) { _mm_setcsr(mode); }
#else
constexpr unsigned long flush_to_zero = 0;  // only x86 is slow on denormals
unsigned long float_mode() { return 0; }
void set_float_mode(unsigned long /*mode*/) {}
#endif

thread_local int thread_limit = 1;
thread_local Conductor* conductor = nullptr;
int64_t largest_grain = INT64_MAX;

/// Offers work(offer) to `count` workers, numbering the offers from 1. A thread has one set of offers out at a time.
template <class F>
std::span<Offer> offer_work(int count, F& work) {
  static const int cores = available_threads();
  thread_local std::unique_ptr<Offer[]> offers;
  thread_local int capacity = 0;
  if (count > capacity) offers = std::make_unique<Offer[]>(capacity = count);
  int next_worker = 0;
  for (int i = 0; i < count; ++i) {
    offers[i].index = i + 1;
    offers[i].make([](void* user, Offer& offer) { (*static_cast<F*>(user))(offer); }, &work, next_worker,
                   std::max(count, cores - 1));
  }
  return {offers.get(), static_cast<size_t>(count)};
}

template <class F>
Conductor::Part on_any_thread(F part) {
  return [part](int index) {
    const ThreadScope alone(1);
    part(index);
  };
}

TenonStatus parallel_for(int64_t count, int64_t grain, TenonStatus (*body)(void*, int64_t, int64_t, int32_t),
                         void* user) {
  if (count <= 0) return TENON_OK;
  auto ranges = static_cast<int>(std::min<int64_t>(thread_limit, count / std::clamp<int64_t>(grain, 1, largest_grain)));
  if (ranges > 1 && conductor != nullptr) ranges = std::min(ranges, conductor->most_ranges);
  // One range leaves the threads to whatever the body calls.
  if (ranges <= 1) return body(user, 0, count, 0);
  const ThreadScope nested(1);
  TenonTeam team;
  const auto run_range = [=, &team](int range) {
    const auto start = [&](int64_t part) { return count / ranges * part + std::min(part, count % ranges); };
    team.report(body(user, start(range), start(range + 1), range));
  };
  if (conductor != nullptr) {
    conductor->run_ranges(ranges, on_any_thread(run_range));
    return team.status();
  }
  auto work = [run_range](Offer& offer) { run_range(offer.index); };
  const std::span<Offer> offers = offer_work(ranges - 1, work);
  run_range(0);
  for (Offer& offer : offers) {
    if (offer.take_back()) run_range(offer.index);
  }
  for (const Offer& offer : offers) offer.await();
  return team.status();
}

/// How long a team waits for its workers: about a tenth of the time that one thread would take. A sleeping worker
/// mostly wakes within the least of this, but on a virtual machine it can take milliseconds.
std::chrono::microseconds patience(double multiplications) {
  constexpr double per_microsecond = 40e3;
  return std::chrono::microseconds(std::lround(std::clamp(multiplications / per_microsecond / 10, 150.0, 20e3)));
}

/// The team is the workers that begin in time.
TenonStatus run_team(int32_t limit, double multiplications, TenonStatus (*body)(void*, TenonTeam*, int32_t, int32_t),
                     void* user) {
  const int helpers = std::max(std::min(limit, thread_limit) - 1, 0);
  const ThreadScope nested(1);
  TenonTeam team;
  if (helpers > 0 && conductor != nullptr) {
    team.conductor = conductor;
    team.size = std::min(helpers + 1, conductor->most_members);
    conductor->run_team(team.size, on_any_thread([&](int index) { team.report(body(user, &team, index, team.size)); }));
    return team.status();
  }
  auto work = [=, &team](Offer& offer) {
    wait_until([&] { return team.size.load(std::memory_order_acquire) != 0; });
    team.report(body(user, &team, offer.index, team.size));
  };
  const std::span<Offer> offers = offer_work(helpers, work);
  int size = 1;
  const auto deadline = std::chrono::steady_clock::now() + patience(multiplications);
  for (Offer& offer : offers) {
    offer.allow_time(deadline);
    if (!offer.take_back()) offer.index = size++;
  }
  team.size.store(size, std::memory_order_release);
  team.report(body(user, &team, 0, size));
  for (const Offer& offer : offers) offer.await();
  return team.status();
}

void await_members(TenonTeam* team) {
  const unsigned generation = team->generation.load(std::memory_order_acquire);
  const int core = sched_getcpu();
  const bool shares_core = team->latest_core.exchange(core, std::memory_order_relaxed) == core;
  if (team->waiting.fetch_add(1, std::memory_order_acq_rel) + 1 == team->size) {
    // A needless store would cost the spinning members a cache miss.
    if (team->crowded != shares_core) team->crowded = shares_core;
    team->waiting.store(0, std::memory_order_relaxed);
    team->generation.store(generation + 1, std::memory_order_release);
  }
  wait_until([&] {
    if (team->generation.load(std::memory_order_acquire) != generation || team->failed) return true;
    // Spinning would keep the core from the member that is awaited.
    if (team->crowded.load(std::memory_order_relaxed)) std::this_thread::yield();
    return false;
  });
}

TenonStatus barrier(TenonTeam* team) {
  if (team->conductor != nullptr) {
    team->conductor->barrier();
  } else {
    await_members(team);
  }
  return team->failed ? set_error("another thread of the team failed") : TENON_OK;
}

}  // namespace

int available_threads() {
  cpu_set_t cores;
  const int allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : max_threads;
  return static_cast<int>(std::min<double>(allowed, std::ceil(ContainerLimits::own().cores)));
}

int threads_for(int setting) {
  require(setting >= 0 && setting <= max_threads, "threads is ", setting, ", but must be from 1 to ", max_threads);
  return setting > 0 ? setting : available_threads();
}

ThreadScope::ThreadScope(int threads)
    : outer_threads_(std::exchange(thread_limit, threads)), outer_float_mode_(float_mode()) {
  if ((outer_float_mode_ & flush_to_zero) == 0) set_float_mode(outer_float_mode_ | flush_to_zero);
}

ThreadScope::~ThreadScope() {
  if ((outer_float_mode_ & flush_to_zero) == 0) set_float_mode(outer_float_mode_);
  thread_limit = outer_threads_;
}

Conductor::Conductor(int ranges, int members)
    : most_ranges(ranges), most_members(members), outer_(std::exchange(conductor, this)) {}

Conductor::~Conductor() { conductor = outer_; }

void ignore_grains() { largest_grain = 1; }

void share_work(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  using Body = std::function<void(int64_t, int64_t)>;
  const auto range = [](void* user, int64_t begin, int64_t end, int32_t /*thread*/) {
    return guarded([&] { (*static_cast<const Body*>(user))(begin, end); });
  };
  check(parallel_for(count, grain, range, const_cast<Body*>(&body)));
}

const HostFunctions threads_functions([](TenonHost& table) {
  table.thread_count = [] { return thread_limit; };
  table.parallel_for = parallel_for;
  table.team = run_team;
  table.barrier = barrier;
});

}  // namespace tenon
