// What the ops of attention share. Queries, keys and values are [batch, heads, length, size].
#pragma once

#include "plugins/microsoft/schema.hpp"

namespace tenon {

/// From [batch, length, heads * size], and back.
Value split_heads(Value x, int64_t heads);
Value merge_heads(Value x);

/// softmax(cap(scale Q K') + bias) V, where several heads of Q may share one of K and V.
struct Attending {
  /// Takes the node's scale, of which 0 means the default.
  Attending(const Node& node, Value q, Value k, Value v);

  /// Adds to the bias, which broadcasts to [batch, heads, queries, keys].
  void add_bias(Value term);
  /// Adds `fill` to the scores where `visible` is false.
  void hide(Value visible, double fill);

  struct Result {
    Value y;  // [batch, length, heads * size]
    /// Only with shows_scores: before the softmax, and after.
    Value scores;
    Value weights;
  };
  Result run() const;

  Value q, k, v;
  Value bias;
  double scale = 0;
  double softcap = 0;
  /// For each head, a score that takes part in the softmax, but has no value.
  Value sinks;
  /// Hides key j from query i if j > i.
  bool is_causal = false;
  bool shows_scores = false;
};

/// Turns the first channels of each head, as many as the tables [positions, pairs] cover. `positions` is [batch,
/// length].
Value rotate_heads(Value x, Value cos, Value sin, Value positions, bool interleaved);

}  // namespace tenon
