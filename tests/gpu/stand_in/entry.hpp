// What the stand-in driver and a compiled program know of each other.
#pragma once

namespace stand_in {

/// The item that is running.
struct Lane {
  struct Index {
    unsigned x;
  };

  Index block;
  Index thread;
  void (*barrier)();
};

constexpr int most_parameters = 32;

/// A program has one for each kernel, named `entry_KERNEL`.
struct Entry {
  int parameters;
  int sizes[most_parameters];
  bool is_pointer[most_parameters];
  void (*call)(void** arguments);
};

}  // namespace stand_in
