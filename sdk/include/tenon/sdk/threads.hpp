// The host's threads, which are the only ones that a kernel may use.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tenon/sdk/host.hpp"

namespace tenon {

/// How many threads a parallel region would get here: 1 inside another. A run has the count that its prepare saw.
inline int thread_count() { return detail::host->thread_count(); }

/// Calls body(begin, end), or body(begin, end, thread), on at most one range of [0, count) per thread. `grain`
/// hints at the shortest range that is worth a thread: a few microseconds of work.
template <class F>
void parallel_for(int64_t count, int64_t grain, const F& body) {
  const auto range = [](void* user, int64_t begin, int64_t end, [[maybe_unused]] int32_t thread) {
    return detail::guarded([&] {
      if constexpr (std::is_invocable_v<F, int64_t, int64_t, int>) {
        (*static_cast<const F*>(user))(begin, end, thread);
      } else {
        (*static_cast<const F*>(user))(begin, end);
      }
    });
  };
  detail::check(detail::host->parallel_for(count, grain, range, const_cast<F*>(&body)));
}

/// A thread's place among those that run one body together.
struct Team {
  /// Waits until every member has come here.
  void barrier() const {
    if (size > 1) detail::check(detail::host->barrier(handle));
  }

  /// This member's share of [0, count) is [begin(count), end(count)).
  int64_t begin(int64_t count) const { return count * index / size; }
  int64_t end(int64_t count) const { return count * (index + 1) / size; }

  TenonTeam* handle;
  int index;
  int size;
};

/// Calls body(team) on each of up to `limit` threads. `work` is a rough count of all their multiplications: the more,
/// the longer the host waits for a thread that is slow to wake. Without barriers, parallel_for is the better choice,
/// since a late thread still gets its range.
template <class F>
void run_team(int limit, double work, const F& body) {
  const auto member = [](void* user, TenonTeam* team, int32_t thread, int32_t threads) {
    return detail::guarded([&] { (*static_cast<const F*>(user))(Team{team, thread, threads}); });
  };
  detail::check(detail::host->team(limit, work, member, const_cast<F*>(&body)));
}

}  // namespace tenon
