#include "plugins/nn/attention/blocks.hpp"

#include <cmath>

#include "plugins/common/caches.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/normalization/row_kernels.hpp"
#include "plugins/nn/workspace.hpp"

namespace tenon::fused {
namespace {

constexpr int64_t cache_line = 16;
/// Whole tiles and whole cache lines. A taller block would compute more of what causality hides.
constexpr int64_t least_block = 48;
/// A score this far below another has a weight of 0 in float.
constexpr float vanishing_distance = 104;
/// The backward pass cuts heads into parts until it has this many. They do not depend on the number of threads.
constexpr int64_t least_backward_tasks = 8;

/// The keys of a block are padded to whole vectors, with weights of 0.
int64_t padded_count(Span keys) { return round_up(keys.size(), cache_line); }

void softmax_row(Span keys, float* scores) {
  std::fill(scores + keys.size(), scores + padded_count(keys), -INFINITY);
  row_kernels().softmax({1, padded_count(keys)}, false, scores, scores);
}

}  // namespace

Masking::Mode masking_mode(const AttributeReader& node) {
  const auto name = node.attribute<std::string_view>("masking");
  return name == "add" ? Masking::Mode::add : name == "select" ? Masking::Mode::select : Masking::Mode::skip;
}

/// The matrices of the next head. Their rows are short and far apart, so the hardware does not fetch them ahead.
class BlockAttention::Lookahead {
 public:
  void add(Matrix<float> matrix, int64_t rows, int64_t columns) { parts_[count_++] = {matrix, rows, columns}; }

  [[gnu::always_inline]] void fetch(int64_t row) const {
    for (const Part* part = parts_; part < parts_ + count_; ++part) {
      for (int64_t i = 0; row < part->rows && i < part->columns; i += cache_line)
        __builtin_prefetch(part->matrix.at(row, i), 0, 2);
    }
  }

 private:
  struct Part {
    Matrix<float> matrix;
    int64_t rows, columns;
  };

  Part parts_[2 * operand_count];
  int count_ = 0;
};

BlockAttention::BlockAttention(Prepare& p, const Operands& operands, bool backward)
    : scale_(p.attribute<float>("scale")),
      masking_(masking_mode(p)),
      nan_to_zero_(p.attribute<bool>("nan_to_zero")),
      causal_(p.attribute<bool>("is_causal")),
      bf16_(p.allows_bf16()),
      backward_(backward),
      heads_(operands.heads),
      queries_(operands.queries),
      keys_(operands.keys),
      width_(operands.width),
      value_width_(operands.value_width),
      past_(p.attribute_or("queries_are_last", false) ? std::max<int64_t>(keys_ - queries_, 0) : 0),
      stride_((ceil_div(keys_, cache_line) | 1) * cache_line) {  // so that a column's lines fall into different sets
  if (p.has_attribute("later_mask")) later_mask_ = p.attribute<float>("later_mask");
  std::ranges::copy(operands.layouts, inputs_);
  for (const Operand i : {query, key, value, mask}) {
    if (backward) gradients_[i] = operands.layout_of(p, i, p.output(i));
  }

  const bool may_hide =
      p.input(mask) && !causal_ && inputs_[mask].strides[-1] != 0 && heads_ * queries_ > 0 && keys_ > cache_line;
  block_ = least_block;
  if (!causal_ && !later_mask_ && !(may_hide && inputs_[mask].row_stride != 0)) {
    // A block's scores take a small part of the second cache, and leave the rest to the keys and values.
    const int64_t most = std::max(caches().second / 8 / stride_, least_block);
    block_ = round_up(ceil_div(queries_ + 1, ceil_div(queries_ + 1, most)), 6);
  }
  blocks_ = ceil_div(queries_, block_);
  if (may_hide) reach_.emplace(p, operands, block_);

  // Each part packs the head anew, which takes two blocks to pay for.
  while (backward && heads_ * parts_ < least_backward_tasks && blocks_ >= 4 * parts_) parts_ *= 2;
  part_sums_ = p.scratch<float>(heads_ * (parts_ - 1) * keys_ * (width_ + value_width_));
}

BlockAttention::Head BlockAttention::make_head() const {
  const auto lines = [](int64_t count) { return round_up(count, cache_line); };
  const int64_t scores = block_ * stride_;
  const int64_t key_columns = lines(packed_size(width_, keys_));
  const int64_t rows = blocks_ > 1 ? lines(packed_size(keys_, backward_ ? width_ : value_width_)) : 0;
  const int64_t for_gradients = backward_ ? scores + packed_size(value_width_, keys_) : 0;
  Head head{};
  head.weights = thread_workspace<float>(scores + key_columns + rows + for_gradients);
  head.key_columns = head.weights + scores;
  head.rows = head.key_columns + key_columns;
  head.score_gradients = head.rows + rows;
  if (backward_) head.value_columns = head.score_gradients + scores;
  return head;
}

void BlockAttention::load_head(const Call& call, int64_t index, Head& head) const {
  if (head.index == index) return;
  head.index = index;
  head.score_bound.reset();
  pack_matrix(input(call, key, index).transposed(), width_, keys_, head.key_columns, bf16_);
  if (backward_) pack_matrix(input(call, value, index).transposed(), value_width_, keys_, head.value_columns, bf16_);
  const Operand mixed = backward_ ? key : value;
  if (blocks_ > 1) pack_matrix(input(call, mixed, index), keys_, width_of(mixed), head.rows, bf16_);
}

/// Early and late blocks take turns, so that under a causal mask equal runs of turns are equal work.
BlockAttention::Block BlockAttention::block_at(const Call& call, Head& head, int64_t turn) const {
  const int64_t row = (turn % 2 == 0 ? turn / 2 : blocks_ - 1 - turn / 2) * block_;
  const int64_t rows = std::min(block_, queries_ - row);
  const Span not_later{0, std::min(past_ + row + rows, keys_)};
  if (causal_) return {row, rows, not_later};

  Reach reach{{0, keys_}, 0};
  if (later_mask_) reach = {not_later, -*later_mask_};
  if (reach_) reach = reach_->at(call, head.index, row);
  // Packed keys start at a panel. In bfloat16, the place of a later row of the packed values is not known.
  const int64_t first = bf16_ ? 0 : reach.keys.begin / packed_panel_width() * packed_panel_width();
  const Span keys{first, std::min(round_up(reach.keys.end, cache_line), keys_)};
  if (keys.size() == keys_) return {row, rows, keys};

  if (!head.score_bound) head.score_bound = score_bound(call, head.index);
  const bool others_vanish = 2 * *head.score_bound + vanishing_distance < reach.gap;
  return {row, rows, others_vanish ? keys : Span{0, keys_}};
}

/// No score of the head is larger in size. Not finite if any operand is not, since even a weight of 0 would spread
/// that.
float BlockAttention::score_bound(const Call& call, int64_t head) const {
  const auto largest = [&](Operand i) {
    return row_kernels().largest_size(input(call, i, head), i == query ? queries_ : keys_, width_of(i));
  };
  if (!std::isfinite(largest(value))) return INFINITY;
  return largest(query) * largest(key) * static_cast<float>(width_) * std::abs(scale_);
}

/// How many tasks of that many queries are worth a thread.
int64_t BlockAttention::grain(int64_t rows) const {
  return ceil_div(min_thread_work, (rows + 8) * keys_ * (width_ + value_width_) + 1);
}

Matrix<float> BlockAttention::input(const Call& call, Operand i, int64_t head, int64_t row) const {
  return inputs_[i].matrix(call.in<float>(i), head, row);
}

BlockAttention::Lookahead BlockAttention::lookahead(const Call& call, int64_t head) const {
  Lookahead made;
  // A longer head has left the cache again before its turn.
  if (head == heads_ || keys_ * width_ > caches().second / 4) return made;
  for (const Operand i : {query, key, value}) {
    const int64_t rows = i == query ? queries_ : keys_;
    made.add(input(call, i, head), rows, width_of(i));
    if (backward_ && call.output(i)) made.add(gradients_[i].matrix(call.out<float>(i), head), rows, width_of(i));
  }
  const float* y = backward_ ? call.in<float>(result) : call.out<float>(0);
  made.add(inputs_[result].matrix(y, head), queries_, value_width_);
  return made;
}

/// scale Q K' + mask
void BlockAttention::score(const Call& call, const Head& head, const Block& block, float* scores) const {
  const int64_t count = block.keys.size();
  Product<float> product{.m = block.rows,
                         .n = count,
                         .k = width_,
                         .a = input(call, query, head.index, block.row),
                         .b = Matrix<float>::from_packed(head.key_columns + block.keys.begin * width_),
                         .c = scores,
                         .c_stride = stride_,
                         .alpha = scale_,
                         .bf16 = bf16_};
  if (call.input(mask)) {
    const Matrix<float> given = input(call, mask, head.index, block.row);
    const bool varies = inputs_[mask].strides[-1] != 0;
    product.accumulate = !varies || given.row_stride != 0;
    product.bias = product.accumulate ? nullptr : given.at(0, block.keys.begin);
    for (int64_t i = 0; i < block.rows && product.accumulate; ++i) {
      if (varies) {
        std::copy_n(given.at(i, block.keys.begin), count, scores + i * stride_);
      } else {
        std::fill_n(scores + i * stride_, count, *given.at(i, 0));
      }
    }
  }
  multiply_serial(product);
}

void BlockAttention::mask_later_keys(int64_t row, Span keys, float* scores) const {
  if (!causal_ && !later_mask_) return;
  float* later = scores + std::min(past_ + row + 1, keys.end);
  const float bias = later_mask_.value_or(-INFINITY);
  if (causal_ || (masking_ != Masking::Mode::add && bias == -INFINITY)) {
    std::fill(later, scores + keys.end, -INFINITY);
  } else {
    std::transform(later, scores + keys.end, later, [bias](float x) { return x + bias; });
  }
}

/// The softmax of a block's scores.
void BlockAttention::weigh(const Call& call, const Head& head, const Block& block) const {
  score(call, head, block, head.weights);
  const Lookahead next = lookahead(call, head.index + 1);
  for (int64_t i = 0; i < block.rows; ++i) {
    next.fetch(block.row + i);
    float* row = head.weights + i * stride_;
    mask_later_keys(block.row + i, block.keys, row);
    softmax_row(block.keys, row);
    // One NaN spoils a whole row, so the usual case costs one look.
    if (keys_ > 0 && std::isnan(row[0])) mend(call, head, {block.row + i, 1, block.keys}, row);
  }
}

/// Weighs again a row that came out as NaN, as `masking` and `nan_to_zero` say.
void BlockAttention::mend(const Call& call, const Head& head, const Block& one, float* weights) const {
  bool is_empty = false;
  if (call.input(mask) && masking_ != Masking::Mode::add) {
    const float* given = input(call, mask, head.index, one.row).data;
    const int64_t step = inputs_[mask].strides[-1];
    score(call, head, one, weights);
    mask_later_keys(one.row, one.keys, weights);
    for (int64_t j = 0; j < one.keys.size(); ++j) {
      if (given[(one.keys.begin + j) * step] == -INFINITY) weights[j] = -INFINITY;
    }
    is_empty = std::count(weights, weights + one.keys.size(), -INFINITY) == one.keys.size();
    softmax_row(one.keys, weights);
  }
  const bool gives_zero = (is_empty && masking_ == Masking::Mode::skip) || (nan_to_zero_ && std::isnan(weights[0]));
  if (gives_zero) std::fill_n(weights, padded_count(one.keys), 0.0F);
}

/// Completes a product that has its a and c, with the block's rows of K or V as b, and runs it.
void BlockAttention::mix_rows(const Call& call, const Head& head, const Block& block, Operand i,
                              Product<float> product) const {
  product.m = block.rows;
  product.n = width_of(i);
  product.k = block.keys.size();
  product.b = input(call, i, head.index, block.keys.begin);
  product.bf16 = bf16_;
  if (blocks_ == 1) return multiply_serial(product);
  // The panels hold all the keys, so each is a packed matrix of its own.
  const int64_t width = packed_panel_width();
  float* c = product.c;
  for (int64_t column = 0; column < width_of(i); column += width) {
    product.n = std::min(width, width_of(i) - column);
    product.b = Matrix<float>::from_packed(head.rows + column * keys_ + block.keys.begin * width);
    product.c = c + column;
    multiply_serial(product);
  }
}

/// Writes a block's results.
void BlockAttention::mix_values(const Call& call, const Head& head, const Block& block) const {
  const int64_t y_stride = inputs_[result].row_stride;
  float* y = call.out<float>(0) + inputs_[result].offset(head.index, block.row);
  const float* weights = head.weights;
  mix_rows(call, head, block, value, {.a = {weights, stride_}, .c = y, .c_stride = y_stride});
  // A hidden value that is not finite spoils its column in every row, since its weight of 0 gives NaN.
  if (masking_ != Masking::Mode::skip || std::none_of(y, y + value_width_, [](float x) { return std::isnan(x); }))
    return;
  const Matrix<float> values = input(call, value, head.index, block.keys.begin);
  for (int64_t i = 0; i < block.rows; ++i, y += y_stride, weights += stride_) {
    std::fill_n(y, value_width_, 0.0F);
    for (int64_t j = 0; j < block.keys.size(); ++j) {
      if (weights[j] == 0) continue;
      const float* row = values.at(j, 0);
      for (int64_t c = 0; c < value_width_; ++c) y[c] += weights[j] * row[c];
    }
  }
}

void BlockAttention::forward(const Call& call) const {
  if (reach_) reach_->measure(call);
  parallel_for(heads_ * blocks_, grain(std::min(block_, queries_)), [&](int64_t begin, int64_t end) {
    Head head = make_head();
    for (int64_t task = begin; task < end; ++task) {
      load_head(call, task / blocks_, head);
      const Block block = block_at(call, head, task % blocks_);
      weigh(call, head, block);
      mix_values(call, head, block);
    }
  });
}

/// The first part sums in the output.
BlockAttention::Sums BlockAttention::sums_of(const Call& call, Operand i, int64_t head, int64_t part) const {
  if (part == 0) return {call.out<float>(i) + gradients_[i].offset(head), gradients_[i].row_stride};
  float* both = part_sums_(call) + (head * (parts_ - 1) + part - 1) * keys_ * (width_ + value_width_);
  return {i == key ? both : both + keys_ * width_, width_of(i)};
}

void BlockAttention::backward_block(const Call& call, const Head& head, const Block& block, int64_t part,
                                    bool adds) const {
  const int64_t count = block.keys.size();
  const Matrix<float> dy = input(call, result, head.index, block.row);
  float* dscores = head.score_gradients;
  const auto values = Matrix<float>::from_packed(head.value_columns + block.keys.begin * value_width_);
  multiply_serial({.m = block.rows,
                   .n = count,
                   .k = value_width_,
                   .a = dy,
                   .b = values,
                   .c = dscores,
                   .c_stride = stride_,
                   .bf16 = bf16_});
  for (int64_t i = 0; i < block.rows; ++i) {
    float* row = dscores + i * stride_;
    std::fill(row + count, row + padded_count(block.keys), 0.0F);
    row_kernels().softmax_gradient({1, padded_count(block.keys)}, false, head.weights + i * stride_, row, row);
    if (!call.output(mask)) continue;
    float* dmask = call.out<float>(mask) + gradients_[mask].offset(head.index, block.row + i);
    std::fill_n(dmask, keys_, 0.0F);
    std::copy_n(row, count, dmask + block.keys.begin);
  }

  if (call.output(query)) {
    float* dq = call.out<float>(query) + gradients_[query].offset(head.index, block.row);
    mix_rows(call, head, block, key,
             {.a = {dscores, stride_}, .c = dq, .c_stride = gradients_[query].row_stride, .alpha = scale_});
  }
  for (const Operand i : {key, value}) {
    if (!call.output(i)) continue;
    const Sums sums = sums_of(call, i, head.index, part);
    multiply_serial({.m = count,
                     .n = width_of(i),
                     .k = block.rows,
                     .a = {i == key ? dscores : head.weights, 1, stride_},
                     .b = i == key ? input(call, query, head.index, block.row) : dy,
                     .c = sums.data + block.keys.begin * sums.stride,
                     .c_stride = sums.stride,
                     .accumulate = adds,
                     .alpha = i == key ? scale_ : 1,
                     .bf16 = bf16_});
  }
}

void BlockAttention::backward_part(const Call& call, Head& head, int64_t part) const {
  const Span turns{blocks_ * part / parts_, blocks_ * (part + 1) / parts_};
  // The first block sets the sums of the keys that it sees.
  const Span first = turns.size() > 0 ? block_at(call, head, turns.begin).keys : Span{0, 0};
  for (const Operand i : {key, value}) {
    if (!call.output(i)) continue;
    const Sums sums = sums_of(call, i, head.index, part);
    for (const Span unseen : {Span{0, first.begin}, Span{first.end, keys_}}) {
      for (int64_t j = unseen.begin; j < unseen.end; ++j) std::fill_n(sums.data + j * sums.stride, width_of(i), 0.0F);
    }
  }
  for (int64_t turn = turns.begin; turn < turns.end; ++turn) {
    const Block block = block_at(call, head, turn);
    weigh(call, head, block);
    backward_block(call, head, block, part, turn > turns.begin);
  }
}

void BlockAttention::join_parts(const Call& call, int64_t head) const {
  for (const Operand i : {key, value}) {
    for (int64_t part = 1; part < parts_ && call.output(i); ++part) {
      const Sums total = sums_of(call, i, head, 0);
      const Sums more = sums_of(call, i, head, part);
      for (int64_t j = 0; j < keys_; ++j) {
        float* row = total.data + j * total.stride;
        std::transform(row, row + width_of(i), more.data + j * more.stride, row, std::plus());
      }
    }
  }
}

void BlockAttention::backward(const Call& call) const {
  if (reach_) reach_->measure(call);
  parallel_for(heads_ * parts_, grain(queries_ / parts_), [&](int64_t begin, int64_t end) {
    Head head = make_head();
    for (int64_t task = begin; task < end; ++task) {
      load_head(call, task / parts_, head);
      backward_part(call, head, task % parts_);
    }
  });
  if (parts_ == 1) return;
  parallel_for(heads_, 1, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) join_parts(call, head);
  });
}

}  // namespace tenon::fused
