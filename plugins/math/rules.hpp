// Small things that this pack's rules share.
#pragma once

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

/// The type in which an expansion keeps its inner values, so that they neither overflow nor round early.
inline DType working_type(DType dtype) {
  return halves.contains(dtype) || dtype == DType::float32 ? DType::float32 : DType::float64;
}

/// Swaps the last two axes.
inline Value transpose_matrices(Value x) {
  Ints perm;
  for (int axis = 0; axis < x.rank(); ++axis) perm.push_back(axis);
  std::swap(perm[perm.size() - 2], perm.back());
  return transpose(x, perm);
}

}  // namespace tenon
