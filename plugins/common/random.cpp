#include "plugins/common/random.hpp"

#include <cmath>
#include <numbers>

namespace tenon {

RandomStream::RandomStream(const Call& call, double seed) : key_(call.random_key()) {
  key_ = bits(bit_cast<int64_t>(seed));
}

// Box and Muller's transform.
double RandomStream::normal(int64_t index) const {
  return std::sqrt(-2 * std::log(1 - uniform(2 * index))) * std::cos(2 * std::numbers::pi * uniform(2 * index + 1));
}

}  // namespace tenon
