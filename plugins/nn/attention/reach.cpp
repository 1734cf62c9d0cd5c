#include "plugins/nn/attention/reach.hpp"

#include <cmath>

#include "plugins/common/thread_work.hpp"

namespace tenon::fused {
namespace {

/// Exporters hide a key with -inf, the lowest float, -1e9 or -10000.
constexpr float hiding_bias = -5000;

Reach row_reach(const float* bias, int64_t keys) {
  Span seen{0, keys};
  float top_hidden = -INFINITY;
  for (; seen.end > 0 && bias[seen.end - 1] <= hiding_bias; --seen.end) {
    top_hidden = std::max(top_hidden, bias[seen.end - 1]);
  }
  // A row that is lowered everywhere hides nothing.
  if (seen.end == 0) return {{0, keys}, INFINITY};
  for (; bias[seen.begin] <= hiding_bias; ++seen.begin) top_hidden = std::max(top_hidden, bias[seen.begin]);
  const float gap = bias[seen.end - 1] - top_hidden;
  return {seen, std::isnan(gap) ? 0 : gap};
}

}  // namespace

MaskReach::MaskReach(Prepare& p, const Operands& operands, int64_t block)
    : layout_(operands.layouts[mask]),
      rows_(layout_.row_stride == 0 ? 1 : operands.queries),
      keys_(operands.keys),
      block_(block),
      blocks_(ceil_div(rows_, block)),
      matrices_(p.input(mask).count() / (rows_ * keys_)),
      found_(p.scratch<Reach>(matrices_ * blocks_)) {}

void MaskReach::measure(const Call& call) const {
  const int64_t grain = ceil_div(min_thread_elements, std::min(block_, rows_) * keys_);
  parallel_for(matrices_ * blocks_, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const float* matrix = call.in<float>(mask) + task / blocks_ * rows_ * keys_;
      const int64_t first = task % blocks_ * block_;
      Reach all{{keys_, 0}, INFINITY};
      for (int64_t row = first; row < std::min(first + block_, rows_); ++row) {
        const Reach one = row_reach(matrix + row * keys_, keys_);
        all.keys = {std::min(all.keys.begin, one.keys.begin), std::max(all.keys.end, one.keys.end)};
        all.gap = std::min(all.gap, one.gap);
      }
      found_(call)[task] = all;
    }
  });
}

Reach MaskReach::at(const Call& call, int64_t head, int64_t row) const {
  const int64_t matrix = layout_.offset(head) / (rows_ * keys_);
  return found_(call)[matrix * blocks_ + (rows_ == 1 ? 0 : row / block_)];
}

}  // namespace tenon::fused
