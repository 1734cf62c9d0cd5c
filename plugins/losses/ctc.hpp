// What connectionist temporal classification's loss and its decoder share.
#pragma once

#include "plugins/losses/rules.hpp"

namespace tenon {

/// Reads a vector of lengths of any integer type, each of which must be at most `limit`.
inline void load_lengths(TensorView lengths, const char* name, int64_t limit, int64_t* loaded) {
  load_as(lengths.dtype(), lengths.raw(), lengths.count(), loaded);
  for (int64_t n = 0; n < lengths.count(); ++n) {
    require(loaded[n] >= 0 && loaded[n] <= limit, name, "[", n, "] is ", loaded[n], ", but must be between 0 and ",
            limit);
  }
}

inline void check_blank(const AttributeReader& node, Dim classes) {
  const auto blank = node.attribute<int64_t>("blank");
  require(blank >= 0 && !(classes.known() && blank >= classes.raw()), "blank is ", blank,
          ", which is out of range for ", classes, " classes");
}

/// ai.tenon.CtcLosses in standard ops.
Values ctc_formula(const AttributeReader& node, const Values& inputs);

/// Adds what a session's CTC loss and its metric take besides the logits and the target.
inline Op with_ctc_lengths(Op op) {
  return op.input("input_lengths", integers).input("target_lengths", integers).attribute("blank", 0);
}

}  // namespace tenon
