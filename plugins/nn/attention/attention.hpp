// The steps of attention in standard ops.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

/// Swaps the last two axes.
Value transpose_matrices(Value x);
Ints inverse_order(const Ints& order);

/// scale Q K'
Value scaled_scores(Value q, Value k, double scale);

/// Which keys each query sees, and what becomes of the others.
struct Masking {
  /// What a mask's -inf does. The choices differ only where scores or values are not finite, or a query sees no key.
  enum class Mode {
    add,     ///< is added to the score, like any other number
    select,  ///< replaces the score, even if that is NaN
    skip,    ///< also: a query that sees no key gives 0, and a key that no query sees is not read
  };

  /// The scores plus the mask, with -inf for the keys that a query does not see.
  Value apply(Value scores) const;
  /// The softmax of the scores that apply() gave.
  Value weigh(Value masked) const;
  /// K or V as [..., keys, size], with zeros for the keys that are not read.
  Value readable(Value x) const;

  Value mask;             ///< may be absent
  double later_mask = 0;  ///< in place of a mask: what it would hold for the keys after each query's own
  bool causal = false;
  Mode mode = Mode::add;
  bool nan_to_zero = false;  ///< weights that would be NaN are 0, as in PyTorch's safe softmax
};

}  // namespace tenon
