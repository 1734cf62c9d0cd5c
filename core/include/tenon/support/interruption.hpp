// Stopping a long run from outside.
#pragma once

#include <cstdint>
#include <functional>

namespace tenon {

/// While one lives, the runs of its thread call `should_stop` between their nodes, a few times a second, and fail once
/// it returns true. An inner one hides an outer one, and with no function it keeps a run from being stopped.
class Interruption {
 public:
  explicit Interruption(std::function<bool()> should_stop);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  /// Null if this thread's runs cannot be stopped.
  static Interruption* current();
  /// Asks, if that is due.
  void look();

 private:
  std::function<bool()> should_stop_;
  Interruption* outer_;
  int64_t due_ = 0;  ///< in milliseconds; 0 before the first look
};

}  // namespace tenon
