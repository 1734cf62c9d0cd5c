// What the ops of ai.onnx.ml share. They keep their parameters in attributes.
#pragma once

#include "plugins/common/index_arithmetic.hpp"
#include "tenon/pack.hpp"

namespace tenon {

inline constexpr TypeSet feature_types = DType::float32 | DType::float64 | DType::int32 | DType::int64;

Op ml_op(const Pack& pack, const char* name, int since = 1);

/// The features as a matrix of that type. A vector is one row.
Value feature_rows(Value x, DType dtype);
/// float64 stays, and all else is computed in float32.
DType arithmetic_type(Value x);

/// A list of floats as a constant. One size may be -1.
Value float_list(const AttributeReader& node, const char* name, DType dtype, Shape shape = {-1});

/// The strings of `classlabels_strings`, or the integers of the attribute that is named.
Handle class_labels(const AttributeReader& node, const char* ints_name);
Op with_class_labels(const Op& op, const char* ints_name);
/// The label of each row's first greatest score.
Value best_labels(TensorView labels, Value scores);

Op with_post_transform(const Op& op);
Value post_transformed(Value scores, std::string_view transform);
/// By the node's attribute, and in float32.
Value final_scores(const Rule& r, Value scores);

}  // namespace tenon
