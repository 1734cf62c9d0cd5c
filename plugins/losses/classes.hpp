// What the losses and metrics over classes share. A node's input 0 is its scores, and input 1 its target.
#pragma once

#include <functional>

#include "plugins/losses/rules.hpp"

namespace tenon {

/// Adds the attributes `class_axis` and `ignore_index`.
Op labelled_schema(const Op& op);

int class_axis_of(const Rule& node);
Value classes_last(Value x, int axis);

/// A target as checked labels for the scores.
Value labels_of(const Rule& node, Value target, int axis, const char* ignore_index = "ignore_index");

/// How many labels are not ignored.
Value count_kept(Value labels, DType dtype);

/// Whether the target has a value for each class, rather than a label.
bool has_probabilities(const Rule& node);

/// Gives one number for some scores, whose classes come last, and their labels.
using LabelledSum = std::function<Value(Value scores, Value labels)>;

/// Adds the inputs `mask` and `scored`.
Op token_schema(const Op& op);

/// The outputs of an op with that schema, which scores each token by the logits at the position before it.
Values sum_over_next_tokens(const Rule& node, const LabelledSum& sum_of);

}  // namespace tenon
