// Timing each node.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace tenon {

/// While one lives, it records each node of the main graphs that its thread runs. A body's time counts for its node.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    std::string op;
    std::string node;
    Clock::time_point start;
    Clock::duration length;
  };

  Profile() { active = this; }
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile() { active = nullptr; }

  std::vector<Event> events;
  static thread_local Profile* active;
};

}  // namespace tenon
