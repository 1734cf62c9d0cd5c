// Threads that take turns, so that a kernel meets the same order in every check.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <vector>

#include "tenon/support/threads.hpp"
#include "tenon/trial.hpp"

namespace tenon::checking {

/// One of the ways in which the host may run a kernel.
struct Order {
  int threads;
  bool is_reversed = false;
  bool splits = true;  ///< or else one thread gets all the work, as when that is little or the others are busy
};

/// "on 3 threads, of which the last runs first"
std::string to_text(const Order& order);

/// While it lives, a parallel_for's ranges run one after another, and so do a team's members between two barriers.
class Turns : public Conductor {
 public:
  explicit Turns(const Order& order);

  void run_ranges(int count, const Part& range) override;
  void run_team(int size, const Part& member) override;
  void barrier() override;

  int regions = 0;  ///< the calls of parallel_for and the teams, so far

 private:
  void await_turn(int rounds);

  ThreadScope threads_;
  bool is_reversed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> rounds_;  // by a member's place in the order: the barriers that it has come to
  bool keeps_turns_ = true;
};

}  // namespace tenon::checking
