// Shorthand for the standard ops that most rules emit, so that a gradient reads as its formula.
#pragma once

#include "tenon/sdk/graph.hpp"

namespace tenon {

// A number takes the element type of the other operand.
#define TENON_OPERATOR(symbol, op)                                                                            \
  [[gnu::noinline]] inline Value operator symbol(Value a, Value b) { return emit(op, {a, b}); }               \
  [[gnu::noinline]] inline Value operator symbol(Value a, double b) { return a symbol scalar(a.dtype(), b); } \
  [[gnu::noinline]] inline Value operator symbol(double a, Value b) { return scalar(b.dtype(), a) symbol b; }
TENON_OPERATOR(+, "Add")
TENON_OPERATOR(-, "Sub")
TENON_OPERATOR(*, "Mul")
TENON_OPERATOR(/, "Div")
TENON_OPERATOR(<, "Less")
TENON_OPERATOR(>, "Greater")
TENON_OPERATOR(<=, "LessOrEqual")
TENON_OPERATOR(>=, "GreaterOrEqual")
#undef TENON_OPERATOR

inline Value operator-(Value x) { return emit("Neg", {x}); }
inline Value equal(Value a, Value b) { return emit("Equal", {a, b}); }
inline Value where(Value condition, Value a, Value b) { return emit("Where", {condition, a, b}); }
inline Value where(Value condition, Value a, double b) { return where(condition, a, scalar(a.dtype(), b)); }
inline Value where(Value condition, double a, Value b) { return where(condition, scalar(b.dtype(), a), b); }

inline Value cast(Value x, DType dtype) { return x.dtype() == dtype ? x : emit("Cast", {x}, {{"to", dtype}}); }
inline Value shape_of(Value x) { return emit("Shape", {x}); }
/// Sizes [start, end) of x, where negative axes count from the end.
inline Value shape_of(Value x, int64_t start, int64_t end = max_rank) {
  return emit("Shape", {x}, {{"start", start}, {"end", end}});
}
/// A size of 0 is literal.
inline Value reshape(Value x, Value shape) { return emit("Reshape", {x, shape}, {{"allowzero", 1}}); }
inline Value transpose(Value x, const Ints& perm) { return emit("Transpose", {x}, {{"perm", perm}}); }
inline Value concat(const Values& parts, int64_t axis = 0) { return emit("Concat", parts, {{"axis", axis}}); }
inline Value unsqueeze(Value x, const Ints& axes) { return emit("Unsqueeze", {x, ints(axes)}); }
inline Value squeeze(Value x, const Ints& axes) { return emit("Squeeze", {x, ints(axes)}); }
inline Value expand(Value x, Value shape) { return emit("Expand", {x, shape}); }
inline Value full_like(Value x, double fill) { return expand(scalar(x.dtype(), fill), shape_of(x)); }
inline Value zeros_like(Value x) { return full_like(x, 0); }

inline Value slice(Value x, int64_t axis, int64_t start, int64_t end) {
  return emit("Slice", {x, ints({start}), ints({end}), ints({axis})});
}

/// `op` is "ReduceSum" or one of its kin. No axes means all.
inline Value reduce(std::string_view op, Value x, const Ints& axes = {}, bool keepdims = false) {
  return emit(op, {x, axes.empty() ? Value() : ints(axes)}, {{"keepdims", keepdims}});
}

/// Undoes broadcasting: sums x down to the shape of `like`.
inline Value sum_like(Value x, Value like) { return emit("ai.tenon.SumLike", {x, like}); }

}  // namespace tenon
