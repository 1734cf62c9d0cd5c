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

  template <class F>
  void for_parts(F f) const;
  void score(const Call& call, const Part& part) const;
  void mix_values(const Call& call, const Part& part) const;

  float scale_;
  int64_t heads_, keys_, width_, value_width_;
  int64_t sharing_;  // neighbouring heads that have the same keys and values
  int64_t pieces_;   // of the keys
  int64_t stride_;   // between the heads' scores
  Layout layouts_[operand_count];
  std::optional<Scratch<float>> scores_;
  std::optional<Scratch<float>> sums_;  // [pieces, heads, value width]
};

}  // namespace tenon::fused
