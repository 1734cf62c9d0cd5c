#include "frontend/data/samples.hpp"

#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/data/watched_file.hpp"

namespace tenon {

std::vector<int64_t> numbers_between(int64_t first, int64_t end) {
  std::vector<int64_t> numbers(std::max<int64_t>(end - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

void shuffle_portably(std::span<int64_t> items, std::mt19937_64& random) {
  for (size_t left = items.size(); left > 1; --left) std::swap(items[left - 1], items[random() % left]);
}

int64_t held_back_count(int64_t count, double share) {
  const int64_t held = std::llround(static_cast<double>(count) * share);
  require(held > 0 && held < count, "data.validation: a share of ", share, " of ", count, " leaves nothing for ",
          held == 0 ? "validation" : "training");
  return held;
}

std::vector<int64_t> hold_back(std::vector<int64_t>& samples, double share, uint64_t seed) {
  const int64_t count = held_back_count(std::ssize(samples), share);
  std::mt19937_64 random(seed);
  std::vector<int64_t> held;
  size_t kept = 0;
  // Each is taken with the probability (still wanted) / (still to see).
  for (size_t i = 0; i < samples.size(); ++i) {
    if (random() % (samples.size() - i) < count - held.size()) {
      held.push_back(samples[i]);
    } else {
      samples[kept++] = samples[i];
    }
  }
  samples.resize(kept);
  return held;
}

std::string checksum_of(const Tensor& array) {
  constexpr size_t most_bytes = size_t{64} << 20;
  constexpr size_t block_bytes = size_t{64} << 10;
  constexpr size_t blocks = 256;
  uLong crc = 0;
  const auto add = [&](std::string_view bytes) {
    if (!bytes.empty()) crc = crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  };
  add(to_text(array));
  const std::string_view all = bytes_of(array);
  read_unchanged(array.owner(), [&] {
    if (all.size() <= most_bytes) return add(all);
    for (size_t i = 0; i < blocks; ++i) add(all.substr((all.size() - block_bytes) * i / (blocks - 1), block_bytes));
  });
  return to_text(crc);
}

}  // namespace tenon
