// What this pack's schemas and expansions share.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

inline Op graphcore_op(const Pack& pack, const char* name, const char* doc) {
  return pack.op("ai.graphcore", name, 1).doc(doc);
}

/// An op from x to y, of one type.
inline Op graphcore_unary(const Pack& pack, const char* name, TypeSet types, const char* doc) {
  return graphcore_op(pack, name, doc).type("T", types).input("x", "T").output("y", "T");
}

/// In a type in which an expansion's inner values neither overflow nor round early.
inline Value widened(Value x) { return halves.contains(x.dtype()) ? cast(x, DType::float32) : x; }

/// For an op that computes with fractions, and truncates its results if it was given integers.
inline Value as_real(Value x) { return integers.contains(x.dtype()) ? cast(x, DType::float64) : widened(x); }

/// Refuses a value, if present, unless it can have these dims.
inline void expect_dims(Value x, std::string_view name, const Dims& dims) {
  if (x && x.has_rank())
    require(!differs(x.dims(), dims), name, " has the shape ", x.dims(), ", but ", dims, " is expected");
}

/// Adds zeros along one axis.
inline Value pad_end(Value x, int64_t axis, int64_t count) {
  return emit("Pad", {x, ints({0, count}), Value(), ints({axis})});
}

}  // namespace tenon
