// Attention with one query for each head, as in decoding a token. Its time goes into reading the keys and values, so
// they are read in place, once for all the heads that share them, and a long context is shared out among the threads.
#pragma once

#include "plugins/nn/attention/operands.hpp"

namespace tenon::fused {

class OneQuery {
 public:
  /// For a node that has keys, and is not causal.
  OneQuery(Prepare& p, const Operands& operands);

  /// False if a result is NaN, which the general kernel may have a rule for.
  bool run(const Call& call) const;

 private:
  /// Some keys, for the heads from `head` on that share them.
  struct Part {
    int64_t head, piece, first_key, keys;
  };

  Part part_at(int64_t task) const;
  void attend(const Call& call, const Part& part, Matrix<float> next_keys) const;
  /// What a piece gives for a head, as QueryPiece::Head has it.
  float* sums_at(const Call& call, int64_t head, int64_t piece) const;
  void join_pieces(const Call& call, int64_t head, float* y) const;

  float scale_;
  int64_t heads_, keys_, width_, value_width_;
  int64_t sharing_;  // neighbouring heads that have the same keys and values
  int64_t pieces_;   // of the keys
  Layout layouts_[operand_count];
  std::optional<Scratch<float>> sums_;
};

}  // namespace tenon::fused
