#include "plugins/ml/rules.hpp"

#include <cmath>
#include <numbers>

namespace tenon {
namespace {

/// sqrt(2) erfinv(2 p - 1), by Winitzki's approximation, on which ONNX's reference and the exporters' tests agree.
Value probit(Value p) {
  constexpr double a = 0.147;
  const Value x = 2 * p - 1;
  const Value log = emit("Log", {(1 - x) * (1 + x)});
  const Value middle = 2 / (std::numbers::pi * a) + log / 2;
  const Value squared = emit("Sqrt", {middle * middle - log / a}) - middle;
  return emit("Sign", {x}) * emit("Sqrt", {2 * emit("Relu", {squared})});
}

/// Scores of zero take no part, and stay zero.
Value softmax_of_nonzero(Value scores) {
  const Value is_zero = emit("Abs", {scores}) <= 1e-7;
  return where(is_zero, 0, emit("Softmax", {where(is_zero, -HUGE_VAL, scores)}));
}

}  // namespace

Op ml_op(const Pack& pack, const char* name, int since) {
  pack.know_opset("ai.onnx.ml", 5);
  return pack.op("ai.onnx.ml", name, since);
}

Value feature_rows(Value x, DType dtype) {
  require(!x.has_rank() || x.rank() == 1 || x.rank() == 2, "X has the shape ", x.has_rank() ? x.dims() : Dims(),
          ", but rank 1 or 2 is expected");
  return cast(x.has_rank() && x.rank() == 2 ? x : emit("Flatten", {x}, {{"axis", -1}}), dtype);
}

DType arithmetic_type(Value x) { return x.dtype() == DType::float64 ? DType::float64 : DType::float32; }

Value float_list(const AttributeReader& node, const char* name, DType dtype, Shape shape) {
  const auto items = node.attribute<Floats>(name);
  const int64_t count = std::ssize(items);
  auto* const open = std::ranges::find(shape, -1);
  if (open != shape.end() && shape.product() < 0 && count % shape.product() == 0) *open = count / -shape.product();
  require(shape.product() == count && count > 0, name, " has ", count, " numbers, which do not fill the shape ", shape);
  return constant(dtype, shape, items);
}

Handle class_labels(const AttributeReader& node, const char* ints_name) {
  const Strings words = node.attribute_or("classlabels_strings", Strings());
  const Ints codes = node.attribute_or(ints_name, Ints());
  require(words.empty() != codes.empty(), "either classlabels_strings or ", ints_name, " must list the classes");
  if (codes.empty()) return Handle::strings({std::ssize(words)}, words);
  Handle labels = Handle::allocate(DType::int64, {std::ssize(codes)});
  std::ranges::copy(codes, labels.data<int64_t>());
  return labels;
}

Op with_class_labels(const Op& op, const char* ints_name) {
  return op.optional<Strings>("classlabels_strings").optional<Ints>(ints_name);
}

Value best_labels(TensorView labels, Value scores) {
  return gather(constant(labels), emit("ArgMax", {scores}, {{"axis", 1}, {"keepdims", 0}}));
}

Op with_post_transform(const Op& op) {
  return op.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"});
}

Value post_transformed(Value scores, std::string_view transform) {
  if (transform == "SOFTMAX") return emit("Softmax", {scores});
  if (transform == "LOGISTIC") return emit("Sigmoid", {scores});
  if (transform == "SOFTMAX_ZERO") return softmax_of_nonzero(scores);
  return transform == "PROBIT" ? probit(scores) : scores;
}

Value final_scores(const Rule& r, Value scores) {
  return cast(post_transformed(scores, r.attribute<std::string_view>("post_transform")), DType::float32);
}

}  // namespace tenon
