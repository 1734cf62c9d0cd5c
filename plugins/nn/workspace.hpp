// Working memory that stays with its thread. Scratch from the host was another core's a moment ago, and taking a cache
// line from another core can cost more than the arithmetic that a kernel does on it.
#pragma once

#include <cstdint>
#include <memory>

namespace tenon {

/// At least `count` uninitialized items, aligned to 64 bytes, until this thread next asks with the same
/// template arguments. It allocates only to grow, so ask for no more than a block that is meant to stay in cache.
template <class T, class Purpose = T>
T* thread_workspace(int64_t count) {
  struct alignas(64) Line {
    T items[64 / sizeof(T)];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local int64_t capacity = 0;
  if (count >= capacity) {
    lines.reset(new Line[count * sizeof(T) / sizeof(Line) + 1]);
    capacity = count + 1;
  }
  return lines[0].items;
}

}  // namespace tenon
