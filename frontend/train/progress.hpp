#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace tenon {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// "1:02:03", or "2:03"
std::string duration_text(double seconds);

/// On stderr: a bar on a terminal, and elsewhere a plain line now and then.
class Progress {
 public:
  /// A `total` of 0 is not known.
  Progress(int64_t done, int64_t total, bool shown);
  Progress(const Progress&) = delete;
  ~Progress() { clear(); }

  void step(int64_t done, double loss, int64_t samples);
  /// A line that stays.
  void say(const std::string& line);

 private:
  void clear();

  int64_t first_;
  int64_t total_;
  bool shown_;
  bool on_terminal_;
  bool drawn_ = false;
  Stopwatch since_start_;
  /// What has happened since the last display.
  struct {
    Stopwatch clock;
    int64_t steps = 0;
    int64_t samples = 0;
    double loss_sum = 0;
  } recent_;
};

}  // namespace tenon
