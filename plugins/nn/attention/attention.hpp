// The steps of attention in standard ops.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

/// Swaps the last two axes.
Value transpose_matrices(Value x);
Ints inverse_order(const Ints& order);

/// scale Q K'
Value scaled_scores(Value q, Value k, double scale);
/// Sets the scores to minus infinity where a key lies more than `offset` after the query.
Value hide_future(Value scores, Value offset);

}  // namespace tenon
