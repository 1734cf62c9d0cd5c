// What the rewrites of several packs ask about values.
#pragma once

#include <cmath>
#include <numeric>
#include <optional>

#include "tenon/pack.hpp"

namespace tenon {

/// The number in a constant of one element.
inline std::optional<double> constant_number(Value x) {
  if (!x || !x.constant() || x.count() != 1 || !numbers.contains(x.dtype())) return std::nullopt;
  return x.constant().scalar<double>();
}

/// Whether `part` certainly broadcasts to the shape of `whole`, and leaves it as it is.
inline bool fits_into(Value part, Value whole) {
  if (!part.has_rank()) return false;
  if (part.rank() == 0) return true;
  if (!whole.has_rank() || part.rank() > whole.rank()) return false;
  for (int back = -part.rank(); back < 0; ++back) {
    if (part.dim(back) != 1 && part.dim(back) != whole.dim(back)) return false;
  }
  return true;
}

/// The number in a constant of one element that does not raise the rank of `other`.
inline std::optional<double> scalar_beside(Value x, Value other) {
  return x && fits_into(x, other) ? constant_number(x) : std::nullopt;
}

/// Whether two values certainly have the same shape.
inline bool same_dims(Value a, Value b) { return a == b || (a.has_rank() && b.has_rank() && a.dims() == b.dims()); }

/// The `perm` that swaps the last two axes.
inline Ints matrix_transposition(int rank) {
  Ints perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[rank - 2], perm[rank - 1]);
  return perm;
}

/// factor * value
struct Scaled {
  Value value;
  double factor = 1;
};

/// Looks through multiplications and divisions by finite, non-zero constants, whose results nothing else reads.
inline Scaled without_factors(Value x) {
  const Node node = x.used_once() ? x.producer() : Node();
  const int sides = node.is("Mul") ? 2 : node.is("Div") ? 1 : 0;
  for (int side = 0; side < sides; ++side) {
    const double number = scalar_beside(node.input(1 - side), node.input(side)).value_or(0);
    if (!std::isnormal(number)) continue;
    const Scaled inner = without_factors(node.input(side));
    return {inner.value, node.is("Mul") ? inner.factor * number : inner.factor / number};
  }
  return {x};
}

}  // namespace tenon
