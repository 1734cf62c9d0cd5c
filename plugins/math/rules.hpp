// Small things that this pack's rules share.
#pragma once

#include <numeric>
#include <optional>
#include <string>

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

/// The `perm` that swaps the last two axes.
inline Ints matrix_transposition(int rank) {
  Ints perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[rank - 2], perm[rank - 1]);
  return perm;
}

/// The node's op, as emit() spells it.
inline std::string qualified_name(const Node& node) {
  return std::string(node.domain()).append(node.domain().empty() ? "" : ".").append(node.op_type());
}

/// A copy of a node with another input i.
inline Value emit_with_input(const Node& node, int i, Value input) {
  Values inputs = node.inputs();
  inputs.resize(std::max(node.input_count(), i + 1));
  inputs[i] = input;
  return emit(qualified_name(node), inputs, node.attributes());
}

}  // namespace tenon
