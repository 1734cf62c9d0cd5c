// What the ops that move data share.
#pragma once

#include "plugins/common/strided_copy.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// The kernel of an op whose output is a box of input 0, in row-major order: a view where it can be, or else a copy.
Run read_box(Prepare& p, const Shape& box, const Placement& from);

/// A Transpose's `perm`, checked, or its default.
Ints permutation(const AttributeReader& transpose, int rank);

/// The axes that optional input `i` lists, each counted from the front; without it, the first `count` axes.
Ints chosen_axes(const Signature& node, int i, int64_t count, int rank);

}  // namespace tenon
