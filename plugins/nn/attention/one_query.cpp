#include "plugins/nn/attention/one_query.hpp"

#include <cmath>

#include "plugins/common/thread_work.hpp"
#include "plugins/nn/attention/query_piece.hpp"

namespace tenon::fused {
namespace {

/// What it costs, in multiplications, to fetch an element from memory.
constexpr int64_t fetch_work = 16;

int64_t heads_that_share(const Layout& layout) {
  if (layout.groups > 1 || layout.heads.empty()) return layout.groups;
  return layout.strides[layout.heads.size() - 1] == 0 ? layout.heads[-1] : 1;
}

}  // namespace

OneQuery::OneQuery(Prepare& p, const Operands& operands)
    : scale_(p.attribute<float>("scale")),
      heads_(operands.heads),
      keys_(operands.keys),
      width_(operands.width),
      value_width_(operands.value_width) {
  std::ranges::copy(operands.layouts, layouts_);
  sharing_ = std::min(heads_that_share(layouts_[key]), heads_that_share(layouts_[value]));
  // The pieces do not depend on the number of threads, and so neither do the sums.
  pieces_ = ceil_div(keys_, QueryPiece::max_keys);
  sums_ = p.scratch<float>(heads_ * pieces_ * (value_width_ + 2));
}

OneQuery::Part OneQuery::part_at(int64_t task) const {
  const int64_t piece = task % pieces_;
  const int64_t first = keys_ * piece / pieces_;
  return {task / pieces_ * sharing_, piece, first, keys_ * (piece + 1) / pieces_ - first};
}

float* OneQuery::sums_at(const Call& call, int64_t head, int64_t piece) const {
  return (*sums_)(call) + (head * pieces_ + piece) * (value_width_ + 2);
}

void OneQuery::attend(const Call& call, const Part& part, Matrix<float> next_keys) const {
  const bool mask_varies = call.input(mask) && layouts_[mask].strides[-1] != 0;
  QueryPiece piece{.count = part.keys,
                   .width = width_,
                   .value_width = value_width_,
                   .keys = layouts_[key].matrix(call.in<float>(key), part.head, part.first_key),
                   .values = layouts_[value].matrix(call.in<float>(value), part.head, part.first_key),
                   .next_keys = next_keys,
                   .scale = scale_,
                   .mask_varies = mask_varies};
  for (int64_t done = 0; done < sharing_; done += QueryPiece::max_heads) {
    QueryPiece::Head heads[QueryPiece::max_heads] = {};
    const int64_t count = std::min(QueryPiece::max_heads, sharing_ - done);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t head = part.head + done + i;
      heads[i].query = call.in<float>(query) + layouts_[query].offset(head);
      heads[i].sums = sums_at(call, head, part.piece);
      if (call.input(mask))
        heads[i].mask = call.in<float>(mask) + layouts_[mask].offset(head) + (mask_varies ? part.first_key : 0);
    }
    piece.heads = std::span(heads, count);
    attend_to_piece(piece);
  }
}

/// Each piece has weighed its values against its own top score.
void OneQuery::join_pieces(const Call& call, int64_t head, float* y) const {
  const auto top_of = [&](int64_t piece) { return sums_at(call, head, piece)[value_width_ + 1]; };
  float top = top_of(0);
  for (int64_t piece = 1; piece < pieces_; ++piece) top = std::max(top, top_of(piece));
  float total = 0;
  std::fill_n(y, value_width_, 0.0F);
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    const float* sums = sums_at(call, head, piece);
    const float share = std::exp(top_of(piece) - top);
    total += share * sums[value_width_];
    for (int64_t i = 0; i < value_width_; ++i) y[i] += share * sums[i];
  }
  const float inverse = 1 / total;
  for (int64_t i = 0; i < value_width_; ++i) y[i] *= inverse;
}

bool OneQuery::run(const Call& call) const {
  const int64_t work = (sharing_ + fetch_work) * ceil_div(keys_, pieces_) * (width_ + value_width_);
  parallel_for(heads_ / sharing_ * pieces_, ceil_div(min_thread_work, work + 1), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const Part next = part_at(task + 1);
      const bool has_next = task + 1 < end;
      attend(call, part_at(task),
             has_next ? layouts_[key].matrix(call.in<float>(key), next.head, next.first_key) : Matrix<float>{});
    }
  });

  bool has_nan = false;
  for (int64_t head = 0; head < heads_; ++head) {
    float* y = call.out<float>(0) + layouts_[result].offset(head);
    join_pieces(call, head, y);
    has_nan = has_nan || std::any_of(y, y + value_width_, [](float x) { return std::isnan(x); });
  }
  return !has_nan;
}

}  // namespace tenon::fused
