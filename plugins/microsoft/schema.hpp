// What this pack's schemas and expansions share.
#pragma once

#include "plugins/common/quantization.hpp"

namespace tenon {

inline Op microsoft_op(const Pack& pack, const char* name, const char* doc) {
  pack.know_opset("com.microsoft", 1);
  return pack.op("com.microsoft", name, 1).doc(doc);
}

/// In a type in which an expansion's inner values neither overflow nor round early.
inline Value widened(Value x) { return x && halves.contains(x.dtype()) ? cast(x, DType::float32) : x; }

/// x, plus a term that may be absent.
inline Value plus(Value x, Value term) { return !x ? term : term ? x + cast(term, x.dtype()) : x; }

/// Refuses a value, if present, unless it can have these dims.
inline void expect_dims(Value x, std::string_view name, const Dims& dims) {
  if (x && x.has_rank())
    require(!differs(x.dims(), dims), name, " has the shape ", x.dims(), ", but ", dims, " is expected");
}

/// The size of an axis, as far as it is known.
inline Dim dim_of(Value x, int64_t axis) { return x.has_rank() ? x.dim(axis) : Dim(); }

/// A scale or a zero point for a whole tensor, which may be absent, as a scalar.
inline Value single(Value parameter, std::string_view name) {
  if (!parameter) return parameter;
  require(!parameter.has_rank() || !differs(parameter.dims().product(), 1), name, " has the shape ", parameter.dims(),
          ", but one element is expected");
  return as_scalar(parameter);
}

/// Positions [begin, end) along an axis, where the bounds are vectors of one element.
inline Value slice(Value x, int64_t axis, Value begin, Value end) {
  return emit("Slice", {x, begin, end, ints({axis})});
}

inline int64_t positive_attribute(const Node& node, const char* name) {
  const auto given = node.attribute<int32_t>(name);
  require(given > 0, name, " is ", given, ", but must be positive");
  return given;
}

}  // namespace tenon
