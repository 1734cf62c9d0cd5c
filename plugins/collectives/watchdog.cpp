#include "plugins/collectives/watchdog.hpp"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "tenon/sdk/host.hpp"

namespace tenon {
namespace {

constexpr const char* timeout_variable = "TENON_COLLECTIVE_TIMEOUT";
/// Leaves replica 0 the time to write a large checkpoint while the others wait.
constexpr double default_timeout = 600;
constexpr double first_warning = 20;
/// Waits are measured in these ticks and not by the clock, so a job that is suspended as a whole does not time out.
constexpr std::chrono::duration<double> tick(0.25);

double read_timeout() {
  const char* given = std::getenv(timeout_variable);
  if (given == nullptr) return default_timeout;
  char* end = nullptr;
  const double seconds = std::strtod(given, &end);
  require(*end == '\0' && seconds > 0, timeout_variable, " is '", given, "', but must be a positive number of seconds");
  return seconds;
}

}  // namespace

Watchdog::Watchdog() : timeout_(read_timeout()) {
  std::thread([this] {
    while (true) {
      std::this_thread::sleep_for(tick);
      look();
    }
  }).detach();
}

void Watchdog::look() {
  const std::lock_guard lock(mutex_);
  if (purpose_ == nullptr) return;
  const double waited = waited_;
  waited_ += tick.count();
  if (waited < std::min(next_warning_, timeout_)) return;
  const std::string message = text(rank_ < 0 ? "a replica" : text("replica ", rank_), " has waited ", waited,
                                   " s for the others in ", purpose_);
  if (waited >= timeout_) {
    std::fprintf(stderr, "tenon: error: %s, and gives up; %s sets this limit\n", message.c_str(), timeout_variable);
    std::_Exit(1);
  }
  log_warning(message);
  next_warning_ *= 2;
}

Watchdog::Wait::Wait(Watchdog& watchdog, int rank, const char* purpose) : watchdog_(watchdog) {
  const std::lock_guard lock(watchdog.mutex_);
  watchdog.rank_ = rank;
  watchdog.purpose_ = purpose;
  watchdog.waited_ = 0;
  watchdog.next_warning_ = first_warning;
}

Watchdog::Wait::~Wait() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.purpose_ = nullptr;
}

}  // namespace tenon
