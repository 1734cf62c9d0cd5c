// Scaling, filling in and selecting features.
#include <cmath>

#include "plugins/ml/rules.hpp"

namespace tenon {
namespace {

Values expand_scaler(Rule& r) {
  const DType dtype = arithmetic_type(r.input(0));
  Value y = cast(r.input(0), dtype);
  if (r.has_attribute("offset")) y = y - float_list(r, "offset", dtype);
  if (r.has_attribute("scale")) y = y * float_list(r, "scale", dtype);
  return cast(y, DType::float32);
}

Values expand_imputer(Rule& r) {
  const Value x = r.input(0);
  if (integers.contains(x.dtype())) {
    const auto fill = r.attribute<Ints>("imputed_value_int64s");
    const Value is_missing = equal(cast(x, DType::int64), ints({r.attribute<int64_t>("replaced_value_int64")}));
    return where(is_missing, constant(x.dtype(), {std::ssize(fill)}, fill), x);
  }
  const auto missing = r.attribute<double>("replaced_value_float");
  const Value is_missing = std::isnan(missing) ? emit("IsNaN", {x}) : equal(x, scalar(x.dtype(), missing));
  return where(is_missing, float_list(r, "imputed_value_floats", x.dtype()), x);
}

Values expand_normalizer(Rule& r) {
  const auto norm = r.attribute<std::string_view>("norm");
  const Value x = cast(r.input(0), arithmetic_type(r.input(0)));
  const Value size = reduce(norm == "MAX" ? "ReduceMax" : norm == "L1" ? "ReduceL1" : "ReduceL2", x, {-1}, true);
  return cast(x / where(equal(size, scalar(x.dtype(), 0)), 1, size), DType::float32);
}

Values expand_binarizer(Rule& r) {
  const Value x = r.input(0);
  return cast(cast(x, floats.contains(x.dtype()) ? x.dtype() : DType::float64) > r.attribute<double>("threshold"),
              x.dtype());
}

Values expand_feature_extractor(Rule& r) {
  const Value picked = gather(r.input(0), as_vector(r.input(1)), -1);
  return expand(picked, ints({1, 1}));  // a vector becomes one row
}

Values expand_feature_vectorizer(Rule& r) {
  const auto widths = r.attribute<Ints>("inputdimensions");
  require(std::ssize(widths) == r.input_count(), "inputdimensions is ", widths, " for ", r.input_count(), " inputs");
  Values parts;
  for (int i = 0; i < r.input_count(); ++i) {
    const Value rows = feature_rows(r.input(i), DType::float32);
    parts.push_back(emit("Pad", {rows, concat({ints({0, 0, 0}), ints({widths[i]}) - axis_size(rows, 1)})}));
  }
  return concat(parts, 1);
}

Op feature_op(const Pack& pack, const char* name, const char* doc, Constraint result) {
  return ml_op(pack, name).doc(doc).type("T", feature_types).input("X", "T").output("Y", result);
}

}  // namespace

TENON_OPS(pack) {
  feature_op(pack, "Scaler", "(X - offset) scale", DType::float32)
      .optional<Floats>("offset")
      .optional<Floats>("scale")
      .expansion(expand_scaler)
      .example("[3, 2] <offset = [1.0, 2.0], scale = [0.5]>");

  feature_op(pack, "Imputer", "Replaces the elements that equal one value, which may be NaN.", "T")
      .optional<Floats>("imputed_value_floats")
      .optional<Ints>("imputed_value_int64s")
      .attribute("replaced_value_float", 0.0F)
      .attribute("replaced_value_int64", 0)
      .expansion(expand_imputer)
      .example("[3, 2] <imputed_value_floats = [1.0, 2.0], imputed_value_int64s = [7]>");

  feature_op(pack, "Normalizer", "Divides each row by its maximum or its norm, unless that is 0.", DType::float32)
      .choice("norm", {"MAX", "L1", "L2"})
      .expansion(expand_normalizer)
      .example(R"([3, 4] in 1..2 <norm = "L2">)");

  feature_op(pack, "Binarizer", "1 where X is over the threshold, and elsewhere 0.", "T")
      .attribute("threshold", 0.0F)
      .expansion(expand_binarizer);

  ml_op(pack, "ArrayFeatureExtractor")
      .doc("Selects along the last axis.")
      .type("T", feature_types | DType::string)
      .input("X", "T")
      .input("Y", DType::int64)
      .output("Z", "T")
      .expansion(expand_feature_extractor)
      .example("[3, 4], [2] in 0..3");

  ml_op(pack, "FeatureVectorizer")
      .doc("Joins the inputs' columns, each input cut or padded to its width.")
      .input("X", feature_types, param::variadic)
      .output("Y", DType::float32)
      .required<Ints>("inputdimensions")
      .expansion(expand_feature_vectorizer)
      .example("[3, 4], [3, 2] <inputdimensions = [3, 3]>");
}

}  // namespace tenon
