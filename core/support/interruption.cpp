#include "tenon/support/interruption.hpp"

#include <ctime>
#include <utility>

#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

thread_local Interruption* innermost = nullptr;

/// The coarse clock takes a few nanoseconds to read.
int64_t milliseconds() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

Interruption::Interruption(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(innermost, should_stop_ ? this : nullptr)) {}

Interruption::~Interruption() { innermost = outer_; }

Interruption* Interruption::current() { return innermost; }

void Interruption::look() {
  constexpr int64_t interval = 250;  // asking Python may take 5 ms, to get its lock
  const int64_t now = milliseconds();
  if (now < due_) return;
  const bool is_first = std::exchange(due_, now + interval) == 0;
  require(is_first || !should_stop_(), "the run was interrupted");
}

}  // namespace tenon
