// Keeps a wait for other replicas from being silent or endless.
#pragma once

#include <mutex>

namespace tenon {

/// Warns about a long wait, and ends the process after TENON_COLLECTIVE_TIMEOUT seconds, since nothing can interrupt
/// an MPI call. It has a thread of its own, and so is never destroyed.
class Watchdog {
 public:
  Watchdog();

  /// The watched stretch. There is one at a time.
  class Wait {
   public:
    Wait(Watchdog& watchdog, int rank, const char* purpose);
    Wait(const Wait&) = delete;
    ~Wait();

   private:
    Watchdog& watchdog_;
  };

 private:
  void look();

  double timeout_;
  std::mutex mutex_;
  int rank_ = -1;
  const char* purpose_ = nullptr;  ///< null between waits
  double waited_ = 0;
  double next_warning_ = 0;
};

}  // namespace tenon
