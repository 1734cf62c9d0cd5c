// The threads share plain memory, so ThreadSanitizer reports any order that the pool promises and does not give.
#include <gtest/gtest.h>

#include <chrono>
#include <numeric>
#include <thread>
#include <vector>

#include "core/packs/host.hpp"
#include "tenon/sdk/error.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

constexpr int threads = 3;
constexpr int rounds = 100;
/// In multiplications: enough that a team waits for workers that are slow to wake.
constexpr double much_work = 1e12;

template <class F>
TenonStatus run_team(F member) {
  const auto body = [](void* user, TenonTeam* team, int32_t thread, int32_t size) -> TenonStatus {
    return (*static_cast<F*>(user))(team, thread, size);
  };
  return host().team(threads, much_work, body, &member);
}

/// The ranges move from round to round, so each thread reads what others wrote.
void count_in_ranges(std::chrono::milliseconds pause = {}) {
  const ThreadScope scope(threads);
  std::vector<int> counts(rounds + threads);
  for (int round = 0; round < rounds; ++round) {
    share_work(round + threads, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++counts[i];
      std::this_thread::yield();  // or the caller would take back all that it offered
    });
    std::this_thread::sleep_for(pause);
  }
  for (int i = 0; i < rounds; ++i) ASSERT_EQ(counts[i + threads - 1], rounds - i);
}

/// Each member passes a number on to the next, across barriers. Returns the team's size.
int pass_around() {
  const ThreadScope scope(threads);
  std::vector<int> slots(threads);
  int members = 0;
  const TenonStatus status = run_team([&](TenonTeam* team, int thread, int size) {
    if (thread == 0) members = size;
    for (int turn = 0; turn < threads; ++turn) {
      ++slots[(thread + turn) % size];
      if (host().barrier(team) != TENON_OK) return TENON_ERROR;
    }
    return TENON_OK;
  });
  EXPECT_EQ(status, TENON_OK);
  EXPECT_EQ(std::reduce(slots.begin(), slots.end()), members * threads);
  return members;
}

TEST(Pool, RangesSeeEarlierOnes) { count_in_ranges(); }

TEST(Pool, WorkersFallAsleepAndWake) { count_in_ranges(std::chrono::milliseconds(3)); }

TEST(Pool, BarriersOrderATeam) {
  int largest = 0;
  for (int round = 0; round < rounds; ++round) largest = std::max(largest, pass_around());
  EXPECT_GT(largest, 1);
}

TEST(Pool, CallersShareTheWorkers) {
  const std::jthread ranges([] { count_in_ranges(); });
  const std::jthread more_ranges([] { count_in_ranges(); });
  for (int round = 0; round < rounds; ++round) pass_around();
}

TEST(Pool, ACallerGetsOneOfSeveralFailures) {
  const ThreadScope scope(threads);
  const auto refuse = [](int64_t /*begin*/, int64_t /*end*/) {
    std::this_thread::yield();
    fail("refused");
  };
  for (int round = 0; round < rounds; ++round) EXPECT_THROW(share_work(threads, 1, refuse), Error);
}

TEST(Pool, AFailureReleasesThoseAtTheBarrier) {
  const ThreadScope scope(threads);
  for (int round = 0; round < rounds; ++round) {
    const TenonStatus status = run_team([](TenonTeam* team, int thread, int size) {
      return thread == size - 1 ? set_error("refused") : host().barrier(team);
    });
    EXPECT_EQ(status, TENON_ERROR);
    EXPECT_STREQ(last_error(), "refused");
  }
}

}  // namespace
}  // namespace tenon
