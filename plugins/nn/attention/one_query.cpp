#include "plugins/nn/attention/one_query.hpp"

#include <cmath>

#include "plugins/common/thread_work.hpp"
#include "plugins/nn/normalization/row_kernels.hpp"

namespace tenon::fused {
namespace {

/// A piece's keys stay in the second cache while each of its heads reads them. It is fixed, so that the number of
/// threads does not change the sums.
constexpr int64_t piece_keys = 256;
/// A product of up to this many rows reads a transposed matrix in place.
constexpr int64_t rows_at_once = 4;
/// What it costs, in multiplications, to fetch an element from memory.
constexpr int64_t fetch_work = 16;

int64_t heads_that_share(const Layout& layout) {
  if (layout.groups > 1 || layout.heads.size() == 0) return layout.groups;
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
  pieces_ = ceil_div(keys_, piece_keys);
  stride_ = round_up(keys_, 16);
  scores_ = p.scratch<float>(heads_ * stride_);
  sums_ = p.scratch<float>(pieces_ * heads_ * value_width_);
}

template <class F>
void OneQuery::for_parts(F f) const {
  const int64_t length = ceil_div(keys_, pieces_);
  const int64_t grain = ceil_div(min_thread_work, (sharing_ + fetch_work) * length * std::max(width_, value_width_));
  parallel_for(heads_ / sharing_ * pieces_, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t piece = task % pieces_;
      const int64_t first = keys_ * piece / pieces_;
      f(Part{task / pieces_ * sharing_, piece, first, keys_ * (piece + 1) / pieces_ - first});
    }
  });
}

void OneQuery::score(const Call& call, const Part& part) const {
  const Layout& queries = layouts_[query];
  const int64_t step = sharing_ > 1 ? queries.strides[queries.heads.size() - 1] : 0;
  float* scores = (*scores_)(call) + part.first_key;
  for (int64_t head = part.head; head < part.head + sharing_; head += rows_at_once) {
    Product<float> product{std::min(rows_at_once, part.head + sharing_ - head), part.keys, width_};
    product.a = {call.in<float>(query) + queries.offset(head), step};
    product.b = layouts_[key].matrix(call.in<float>(key), part.head, part.first_key).transposed();
    product.c = scores + head * stride_;
    product.c_stride = stride_;
    product.alpha = scale_;
    multiply_serial(product);
  }
  for (int64_t head = part.head; head < part.head + sharing_ && call.input(mask); ++head) {
    const int64_t mask_step = layouts_[mask].strides[-1];
    const float* given = call.in<float>(mask) + layouts_[mask].offset(head) + part.first_key * mask_step;
    for (int64_t j = 0; j < part.keys; ++j) scores[head * stride_ + j] += given[j * mask_step];
  }
}

void OneQuery::mix_values(const Call& call, const Part& part) const {
  Product<float> product{sharing_, value_width_, part.keys};
  product.a = {(*scores_)(call) + part.head * stride_ + part.first_key, stride_};
  product.b = layouts_[value].matrix(call.in<float>(value), part.head, part.first_key);
  product.c = (*sums_)(call) + (part.piece * heads_ + part.head) * value_width_;
  product.c_stride = value_width_;
  multiply_serial(product);
}

bool OneQuery::run(const Call& call) const {
  for_parts([&](const Part& part) { score(call, part); });
  parallel_for(heads_, ceil_div(min_thread_work, fetch_work * stride_), [&](int64_t begin, int64_t end) {
    float* scores = (*scores_)(call) + begin * stride_;
    for (int64_t i = 0; i < end - begin; ++i) std::fill_n(scores + i * stride_ + keys_, stride_ - keys_, -INFINITY);
    row_kernels().softmax({end - begin, stride_}, false, scores, scores);
  });
  for_parts([&](const Part& part) { mix_values(call, part); });

  bool has_nan = false;
  for (int64_t head = 0; head < heads_; ++head) {
    float* y = call.out<float>(0) + layouts_[result].offset(head);
    const float* sums = (*sums_)(call) + head * value_width_;
    std::copy_n(sums, value_width_, y);
    for (int64_t piece = 1; piece < pieces_; ++piece) {
      std::transform(y, y + value_width_, sums + piece * heads_ * value_width_, y, std::plus());
    }
    has_nan = has_nan || std::any_of(y, y + value_width_, [](float x) { return std::isnan(x); });
  }
  return !has_nan;
}

}  // namespace tenon::fused
