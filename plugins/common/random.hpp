// Counter-based random numbers: element i of a stream depends only on the key and i, whichever thread asks.
#pragma once

#include <cstdint>

#include "tenon/sdk/kernel.hpp"

namespace tenon {

class RandomStream {
 public:
  /// The stream of this run of the node, and of the op's own seed.
  explicit RandomStream(const Call& call, double seed = 0);

  /// SplitMix64 at position `index`.
  uint64_t bits(int64_t index) const {
    uint64_t z = key_ + static_cast<uint64_t>(index) * 0x9E3779B97F4A7C15U;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
    return z ^ (z >> 31);
  }

  /// In [0, 1).
  double uniform(int64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

  /// Mean 0 and variance 1.
  double normal(int64_t index) const;

 private:
  uint64_t key_;
};

}  // namespace tenon
