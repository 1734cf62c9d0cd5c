#pragma once

#include <cstdint>

namespace tenon {

/// Folds `more` into a hash, with SplitMix64's finalizer. Random streams are keyed by it, so it never changes.
constexpr uint64_t mix(uint64_t hash, uint64_t more) {
  uint64_t z = (hash ^ (hash >> 32)) * 0x9E3779B97F4A7C15U + more + 1;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31);
}

}  // namespace tenon
