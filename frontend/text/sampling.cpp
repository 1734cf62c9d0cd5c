#include "frontend/text/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace tenon::language {
namespace {

/// The tokens that top_k leaves, likeliest first if that matters.
Tokens candidates_of(std::span<const float> logits, const GenerationOptions& options) {
  Tokens ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto is_likelier = [&](int64_t a, int64_t b) { return std::pair(logits[b], a) < std::pair(logits[a], b); };
  if (options.top_k > 0 && options.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + options.top_k, is_likelier);
    ids.resize(options.top_k);
  } else if (options.top_p < 1) {
    // Tokens below 1 / n of the share that top_p drops cannot add up to it, and need no sorting.
    const double lowest = std::log((1 - options.top_p) / static_cast<double>(ids.size()));
    const double floor = std::ranges::max(logits) + lowest * options.temperature.value_or(1);
    const auto rest = std::stable_partition(ids.begin(), ids.end(), [&](int64_t id) { return logits[id] >= floor; });
    std::sort(ids.begin(), rest, is_likelier);
  }
  return ids;
}

}  // namespace

void check_sampling(const GenerationOptions& options) {
  const double temperature = options.temperature.value_or(0);
  require(options.max_tokens >= 0, "max_tokens is ", options.max_tokens, ", but cannot be negative");
  require(temperature >= 0 && std::isfinite(temperature), "the temperature is ", temperature,
          ", but must be 0 or more");
  require(options.top_k >= 0, "top_k is ", options.top_k, ", but cannot be negative");
  require(options.top_p > 0 && options.top_p <= 1, "top_p is ", options.top_p, ", but must be above 0 and at most 1");
}

int64_t choose_token(std::span<const float> logits, const GenerationOptions& options, std::mt19937_64& random) {
  const auto best = std::ranges::max_element(logits);
  require(std::isfinite(*best) && std::ranges::none_of(logits, [](float x) { return std::isnan(x); }),
          "the model's logits are not finite");
  const double temperature = options.temperature.value_or(options.top_k > 0 || options.top_p < 1 ? 1 : 0);
  if (temperature == 0) return best - logits.begin();

  const Tokens ids = candidates_of(logits, options);
  std::vector<double> sums;  // of the weights up to each candidate
  sums.reserve(ids.size());
  for (const int64_t id : ids)
    sums.push_back((sums.empty() ? 0 : sums.back()) + std::exp((logits[id] - *best) / temperature));
  const auto last = std::ranges::lower_bound(sums, options.top_p * sums.back());
  const double uniform = std::ldexp(static_cast<double>(random() >> 11), -53);
  return ids[std::upper_bound(sums.begin(), last, uniform * *last) - sums.begin()];
}

}  // namespace tenon::language
