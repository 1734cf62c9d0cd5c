// softmax(scale Q K' + mask) V without the matrix of scores in memory: a block of queries at a time, against the keys
// that it sees, and computed again in the backward pass.
#pragma once

#include <optional>

#include "plugins/nn/attention/attention.hpp"
#include "plugins/nn/attention/reach.hpp"

namespace tenon::fused {

class BlockAttention {
 public:
  BlockAttention(Prepare& p, const Operands& operands, bool backward);

  void forward(const Call& call) const;
  void backward(const Call& call) const;

 private:
  /// What a thread holds of the head that it works on, and of the block.
  struct Head {
    int64_t index = -1;
    std::optional<float> score_bound;
    float* weights;
    float* score_gradients;
    float* key_columns;    // K', packed
    float* value_columns;  // V', packed, in the backward pass
    float* rows;           // V, or in the backward pass K, packed if several blocks read it
  };

  /// Some queries of one head, and the keys that they may see. Its scores start with the first of those.
  struct Block {
    int64_t row, rows;
    Span keys;
  };

  /// Where a part of a head's blocks sums the gradient of K or of V.
  struct Sums {
    float* data;
    int64_t stride;
  };

  class Lookahead;

  Head make_head() const;
  void load_head(const Call& call, int64_t index, Head& head) const;
  Block block_at(const Call& call, Head& head, int64_t turn) const;
  float score_bound(const Call& call, int64_t head) const;
  int64_t grain(int64_t rows) const;
  int64_t width_of(Operand i) const { return i == value ? value_width_ : width_; }
  Matrix<float> input(const Call& call, Operand i, int64_t head, int64_t row = 0) const;
  Lookahead lookahead(const Call& call, int64_t head) const;

  void score(const Call& call, const Head& head, const Block& block, float* scores) const;
  void mask_later_keys(int64_t row, Span keys, float* scores) const;
  void weigh(const Call& call, const Head& head, const Block& block) const;
  void mend(const Call& call, const Head& head, const Block& one, float* weights) const;
  void mix_rows(const Call& call, const Head& head, const Block& block, Operand i, Product<float> product) const;
  void mix_values(const Call& call, const Head& head, const Block& block) const;

  Sums sums_of(const Call& call, Operand i, int64_t head, int64_t part) const;
  void backward_part(const Call& call, Head& head, int64_t part) const;
  void backward_block(const Call& call, const Head& head, const Block& block, int64_t part, bool adds) const;
  void join_parts(const Call& call, int64_t head) const;

  float scale_;
  Masking::Mode masking_;
  bool nan_to_zero_, causal_, bf16_, backward_;
  std::optional<float> later_mask_;
  int64_t heads_, queries_, keys_, width_, value_width_;
  int64_t past_;  // the keys before the first query's own
  Layout inputs_[operand_count];
  Layout gradients_[operand_count];
  int64_t block_, blocks_, stride_;
  int64_t parts_ = 1;  // into which the backward pass cuts a head's blocks
  std::optional<MaskReach> reach_;
  Scratch<float> part_sums_;
};

Masking::Mode masking_mode(const AttributeReader& node);

}  // namespace tenon::fused
