// Linear models.
#include "plugins/ml/rules.hpp"

namespace tenon {
namespace {

Value linear_scores(const Rule& r, int64_t count) {
  const Value x = feature_rows(r.input(0), arithmetic_type(r.input(0)));
  const Value weights = float_list(r, "coefficients", x.dtype(), {count, -1});
  const Value products = emit("MatMul", {x, transpose(weights, {1, 0})});
  return r.has_attribute("intercepts") ? products + float_list(r, "intercepts", x.dtype(), {count}) : products;
}

// Two classes may share one score, which is that of the second.
Values expand_linear_classifier(Rule& r) {
  const Handle labels = class_labels(r, "classlabels_ints");
  const bool is_shared = labels.count() == 2 && r.attribute_or("intercepts", Floats()).size() == 1;
  Value scores = linear_scores(r, is_shared ? 1 : labels.count());
  if (is_shared) scores = concat({-scores, scores}, 1);
  return {best_labels(labels, scores), final_scores(r, scores)};
}

Values expand_linear_regressor(Rule& r) {
  const auto targets = r.attribute<int64_t>("targets");
  require(targets > 0, "targets is ", targets, ", but must be positive");
  return final_scores(r, linear_scores(r, targets));
}

Op linear_op(const Pack& pack, const char* name) {
  return with_post_transform(ml_op(pack, name))
      .input("X", feature_types)
      .required<Floats>("coefficients")
      .optional<Floats>("intercepts");
}

}  // namespace

TENON_OPS(pack) {
  with_class_labels(linear_op(pack, "LinearClassifier"), "classlabels_ints")
      .doc("A linear score for each class, and the label of the greatest.")
      .output("Y", DType::string | DType::int64)
      .output("Z", DType::float32)
      .attribute("multi_class", 0)  // post_transform already says how the classes compete
      .expansion(expand_linear_classifier)
      .example("[3, 2] <coefficients = [1.0, 2.0, -1.0, 0.5], classlabels_ints = [0, 1]>");

  linear_op(pack, "LinearRegressor")
      .doc("A linear function for each target.")
      .output("Y", DType::float32)
      .attribute("targets", 1)
      .expansion(expand_linear_regressor)
      .example("[3, 2] <coefficients = [1.0, 2.0]>");
}

}  // namespace tenon
