#include "frontend/check/turns.hpp"

#include <algorithm>
#include <climits>
#include <thread>

namespace tenon::checking {
namespace {

/// Each turn wakes the whole team, and a kernel may have thousands of barriers.
constexpr int largest_team = 4;
/// A member that keeps its turn for longer may be waiting for another in some way of its own.
constexpr std::chrono::seconds longest_turn(2);

thread_local int own_place = 0;

}  // namespace

std::string to_text(const Order& order) {
  return text("on ", order.threads, " threads, of which ",
              !order.splits       ? "one gets all the work"
              : order.is_reversed ? "the last runs first"
                                  : "each ends before the next begins");
}

Turns::Turns(const Order& order)
    : Conductor(order.splits ? order.threads : 1, order.splits ? largest_team : 1),
      threads_(order.threads),
      is_reversed_(order.is_reversed) {}

void Turns::run_ranges(int count, const Part& range) {
  ++regions;
  for (int i = 0; i < count; ++i) range(is_reversed_ ? count - 1 - i : i);
}

void Turns::run_team(int size, const Part& member) {
  ++regions;
  rounds_.assign(size, 0);
  std::vector<std::jthread> members;
  for (int place = 0; place < size; ++place) {
    members.emplace_back([=, this, &member] {
      own_place = place;
      await_turn(0);
      member(is_reversed_ ? size - 1 - place : place);
      const std::lock_guard lock(mutex_);
      rounds_[place] = INT_MAX;
      changed_.notify_all();
    });
  }
}

void Turns::barrier() { await_turn(rounds_[own_place] + 1); }

void Turns::await_turn(int rounds) {
  std::unique_lock lock(mutex_);
  rounds_[own_place] = rounds;
  changed_.notify_all();
  changed_.wait(lock, [&] { return std::ranges::min(rounds_) >= rounds; });
  const auto is_due = [&] {
    return !keeps_turns_ ||
           std::all_of(rounds_.begin(), rounds_.begin() + own_place, [&](int of) { return of > rounds; });
  };
  if (!changed_.wait_for(lock, longest_turn, is_due)) keeps_turns_ = false;
}

}  // namespace tenon::checking
