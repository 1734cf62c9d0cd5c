// Finds the keys that a mask hides from a whole block of queries, whatever computed it: causality, a window or padding.
#pragma once

#include "plugins/common/window.hpp"
#include "plugins/nn/attention/operands.hpp"

namespace tenon::fused {

struct Reach {
  Span keys;
  /// In each row, the mask of every other key lies at least this far below that of one of these.
  float gap;
};

class MaskReach {
 public:
  /// For a mask that varies from key to key, and blocks of `block` queries.
  MaskReach(Prepare& p, const Operands& operands, int64_t block);

  /// Reads the hidden ends of the mask's rows, once for all the heads that share them.
  void measure(const Call& call) const;
  Reach at(const Call& call, int64_t head, int64_t row) const;

 private:
  Layout layout_;
  int64_t rows_, keys_;  // of one of the mask's matrices
  int64_t block_, blocks_, matrices_;
  Scratch<Reach> found_;
};

}  // namespace tenon::fused
