#include "plugins/losses/softmax_row.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#define HWY_TARGET_INCLUDE "plugins/losses/softmax_row.cpp"
#include "plugins/common/vector_math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

/// A sum of this many floats keeps its precision; the blocks' sums are added as doubles.
constexpr int64_t sum_block = 2048;

float highest_of(const float* scores, int64_t count) {
  Vec even = splat(-INFINITY);
  Vec odd = even;
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    even = std::exchange(odd, hn::Max(even, part.pad(part.load(scores + i), -INFINITY)));
  });
  return max_of(hn::Max(even, odd));
}

}  // namespace

LogSoftmax<float> softmax_floats(const float* scores, int64_t count, float scale, float* scaled) {
  const float highest = highest_of(scores, count);
  double total = 0;
  for (int64_t first = 0; first < count; first += sum_block) {
    Vec sum = zeros();
    for_vectors(std::min(sum_block, count - first), [&](int64_t i, auto part) HWY_ATTR {
      // The next row usually follows, and arrives from memory while this one is computed.
      __builtin_prefetch(scores + count + first + i, 0, 2);
      const Vec power = exp_bounded(part.pad(part.load(scores + first + i) - splat(highest), -INFINITY));
      sum += power;
      if (scaled != nullptr) part.store(power, scaled + first + i);
    });
    total += sum_of(sum);
  }
  if (scaled != nullptr) {
    const Vec factor = splat(scale / total);
    map_vectors(
        count, scaled, [&](Vec power) HWY_ATTR { return power * factor; }, scaled);
  }
  return {highest, std::log(static_cast<float>(total))};
}

void exp_floats(const float* x, int64_t count, float* y) {
  map_vectors(
      count, y, [](Vec v) HWY_ATTR { return exp(v); }, x);
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

LogSoftmax<float> softmax_row(const float* scores, int64_t count, float scale, float* scaled) {
  static const auto kernel = TENON_DISPATCH(softmax_floats);
  return kernel(scores, count, scale, scaled);
}

LogSoftmax<double> softmax_row(const double* scores, int64_t count, double scale, double* scaled) {
  const double highest = *std::max_element(scores, scores + count);
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += std::exp(scores[i] - highest);
  if (scaled != nullptr) {
    for (int64_t i = 0; i < count; ++i) scaled[i] = scale / total * std::exp(scores[i] - highest);
  }
  return {highest, std::log(total)};
}

void exp_row(const float* x, int64_t count, float* y) {
  static const auto kernel = TENON_DISPATCH(exp_floats);
  kernel(x, count, y);
}

void exp_row(const double* x, int64_t count, double* y) {
  std::transform(x, x + count, y, [](double v) { return std::exp(v); });
}

}  // namespace tenon
#endif
