// Where the time of a call goes.
#pragma once

#include <functional>

#include "frontend/cli/commands.hpp"
#include "tenon/profile.hpp"

namespace tenon::cli {

class OpTimes {
 public:
  /// Makes the call that many times, and times each node.
  OpTimes(const std::function<void()>& call, size_t runs);

  /// By op, the slowest first, per call.
  std::vector<Strings> table() const;
  Json json() const;
  /// In Chrome's trace event format.
  void write_trace(const std::string& file) const;

 private:
  struct Total {
    std::string op;
    size_t calls = 0;
    double milliseconds = 0;
    double share = 0;
  };

  std::vector<Profile::Event> events_;
  std::vector<Total> totals_;
};

}  // namespace tenon::cli
