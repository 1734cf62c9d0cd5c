// Metrics over classes. Those that are no mean have a second op, which makes the result of all the batches' outputs.
#include <cmath>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/losses/classes.hpp"

namespace tenon {
namespace {

std::string_view loss_beside(const Rule& node) { return node.attribute<std::string_view>("loss"); }

bool has_independent_classes(const Rule& node) {
  return loss_beside(node) == "bce_with_logits" || loss_beside(node) == "sigmoid_focal";
}

Value best_class(Value scores) { return emit("ArgMax", {scores}, {{"axis", -1}, {"keepdims", 0}}); }

Value count_true(Value flags, const Ints& axes = {}) { return reduce("ReduceSum", cast(flags, DType::float32), axes); }

/// A target of probabilities stands for its likeliest class.
Value true_labels(const Rule& node) {
  const int axis = class_axis_of(node);
  if (!has_probabilities(node)) return labels_of(node, node.input(1), axis);
  return best_class(classes_last(fit_target(node.input(1), widen(node.input(0))), axis));
}

Values sum_over_labels(const Rule& node, const LabelledSum& sum_of) {
  if (loss_beside(node) == "next_token") return sum_over_next_tokens(node, sum_of);
  require(!node.input(2) && !node.input(3), "mask and scored need `loss: next_token`");
  const Value scores = widen(node.input(0));
  const int axis = class_axis_of(node);
  require(!(scores.dim(axis) == 1), "the output has the shape ", scores.dims(),
          " and so one class; the metric for single logits is binary_accuracy");
  const Value labels = true_labels(node);
  return session_outputs(node, sum_of(classes_last(scores, axis), labels), count_kept(labels, DType::int64));
}

Values accuracy(Rule& node) {
  return sum_over_labels(node,
                         [](Value scores, Value labels) { return count_true(equal(best_class(scores), labels)); });
}

/// A class with the same score counts as ahead of the label's.
Values top_k_accuracy(Rule& node) {
  const auto k = node.attribute<int64_t>("k");
  require(k > 0, "k is ", k, ", but must be positive");
  return sum_over_labels(node, [&](Value scores, Value labels) {
    const Value own = emit("GatherElements", {scores, unsqueeze(labels, {-1})}, {{"axis", -1}});
    const Value place = count_true(emit("Not", {scores < own}), {-1});
    return count_true(emit("And", {place <= static_cast<double>(k), labels >= 0}));
  });
}

Values log_perplexity(Rule& node) {
  return sum_over_labels(node, [](Value scores, Value labels) { return emit("ai.tenon.ClassLoss", {scores, labels}); });
}

/// A yes or no for each sample and class, as matrices.
struct Decisions {
  explicit Decisions(const Rule& node) {
    require(loss_beside(node) != "next_token", "this metric does not score next tokens");
    const Value output = cast(node.input(0), DType::float64);
    const auto as_matrix = [](Value x, int64_t axis = -1) { return emit("Flatten", {x}, {{"axis", axis}}); };
    if (has_independent_classes(node) || output.rank() < 2 || output.dim(class_axis_of(node)) == 1) {
      const int64_t axis = has_independent_classes(node) && output.rank() == 2 ? 1 : output.rank();
      scores = as_matrix(output, axis);
      predicted = scores > 0;
      actual = as_matrix(fit_target(node.input(1), output), axis) > 0.5;
      counts = equal(actual, actual);
      return;
    }
    const Value logits = as_matrix(classes_last(output, class_axis_of(node)));
    const Value labels = reshape(true_labels(node), ints({-1, 1}));
    const Value classes = iota(axis_size(logits, 1));
    scores = emit("LogSoftmax", {logits});
    counts = expand(labels >= 0, shape_of(logits));
    predicted = emit("And", {equal(unsqueeze(best_class(logits), {1}), classes), counts});
    actual = equal(labels, classes);
  }

  Value scores;
  Value predicted;
  Value actual;
  Value counts;  // false for an ignored label
};

/// [3, classes]: how often each class was predicted rightly, was predicted, and was right.
Values f1_counts(Rule& node) {
  const Decisions decisions(node);
  const Value right = emit("And", {decisions.predicted, decisions.actual});
  Values rows;
  for (const Value flags : {right, decisions.predicted, decisions.actual})
    rows.push_back(reduce("ReduceSum", cast(flags, DType::float64), {0}, true));
  return {concat(rows), scalar(DType::float64, 1)};
}

/// F1 is 2 right / (predicted + actual). A class that is neither predicted nor occurs does not count.
Values f1_result(Rule& node) {
  auto average = node.attribute<std::string_view>("average");
  const Value counts = node.input(0);
  const int64_t classes = counts.size(1);
  if (average == "auto") average = classes <= (has_independent_classes(node) ? 1 : 2) ? "binary" : "macro";
  require(average != "binary" || classes <= 2, "average is binary, but there are ", classes, " classes");
  const auto row = [&](int64_t i) {
    return slice(slice(counts, 0, i, i + 1), 1, average == "binary" ? -1 : 0, classes);
  };
  const auto ratio = [](Value a, Value b) { return where(b > 0, a / b, 0); };
  const Value seen = row(1) + row(2);
  if (average == "micro") return ratio(2 * sum(row(0)), sum(seen));
  const Value weights = average == "weighted" ? row(2) : cast(seen > 0, DType::float64);
  return ratio(sum(weights * ratio(2 * row(0), seen)), sum(weights));
}

/// [samples, classes, 2]: a score, and 1 if that class is right, 0 if it is not, and -1 for an ignored label.
Values auc_rows(Rule& node) {
  const Decisions decisions(node);
  const Value truth = where(decisions.counts, cast(decisions.actual, DType::float64), -1);
  return {concat({unsqueeze(decisions.scores, {2}), unsqueeze(truth, {2})}, 2), scalar(DType::float64, 1)};
}

/// The share of the pairs of a positive and a negative in which the positive scores higher. A tie counts half.
double area_under_curve(const Floats& positives, Floats negatives) {
  const auto is_nan = [](double score) { return std::isnan(score); };
  if (std::ranges::any_of(positives, is_nan) || std::ranges::any_of(negatives, is_nan)) return NAN;
  std::ranges::sort(negatives);
  double wins = 0;
  for (const double score : positives) {
    const auto [first_tie, last_tie] = std::equal_range(negatives.begin(), negatives.end(), score);
    wins += static_cast<double>(first_tie - negatives.begin()) + static_cast<double>(last_tie - first_tie) / 2;
  }
  return wins / static_cast<double>(positives.size()) / static_cast<double>(negatives.size());
}

/// The mean over the classes that have both positives and negatives.
void auc_result(Call& call) {
  const int64_t samples = call.input(0).size(0);
  const int64_t classes = call.input(0).size(1);
  double total = 0;
  double counted = 0;
  for (int64_t c = 0; c < classes; ++c) {
    Floats positives;
    Floats negatives;
    for (int64_t i = 0; i < samples; ++i) {
      const double* pair = call.in<double>(0) + 2 * (i * classes + c);
      if (pair[1] >= 0) (pair[1] > 0 ? positives : negatives).push_back(pair[0]);
    }
    if (positives.empty() || negatives.empty()) continue;
    total += area_under_curve(positives, std::move(negatives));
    ++counted;
  }
  *call.out<double>(0) = counted > 0 ? total / counted : NAN;
}

/// The host sets `loss` to the type of the loss from which the metric takes its keys.
Op class_metric(const Op& op) { return labelled_schema(op).attribute("loss", ""); }

Op decision_metric(const Pack& pack, const char* op_type, const char* role) {
  return class_metric(pack.op("ai.tenon", op_type, 1))
      .role(role)
      .input("output", floats)
      .input("target", numbers | DType::boolean)
      .output("sum", DType::float64)
      .output("weight", DType::float64)
      .example("[5, 3], int64[5] in 0..2");
}

}  // namespace

TENON_OPS(pack) {
  const std::initializer_list<const char*> averages = {"auto", "binary", "macro", "micro", "weighted"};

  class_metric(token_schema(session_op(pack, "Accuracy", "metric:accuracy")))
      .doc("The share of labels whose class has the highest output.")
      .expansion(accuracy);

  class_metric(token_schema(session_op(pack, "TopKAccuracy", "metric:top_k")))
      .doc("The share of labels whose class has one of the k highest outputs.")
      .attribute("k", 5)
      .expansion(top_k_accuracy)
      .example("[5, 19], int64[5] in 0..18");

  class_metric(token_schema(session_op(pack, "LogPerplexity", "metric:perplexity")))
      .role("minimized_metric:perplexity")
      .doc("The plain cross-entropy of softmax(output) with labels.")
      .expansion(log_perplexity)
      .example("[5, 19], int64[5] in 0..18");
  result_op(pack, "Perplexity", "metric_of_sums:perplexity")
      .doc("exp(sum / weight)")
      .expansion([](Rule& node) { return emit("Exp", {node.input(0) / node.input(1)}); })
      .example("float64[] in 1..2, float64[] in 1..2");

  decision_metric(pack, "F1Counts", "metric:f1")
      .doc("For each class: how often it was predicted rightly, was predicted, and was right.")
      .choice("average", averages)
      .expansion(f1_counts);
  result_op(pack, "F1", "metric_of_sums:f1")
      .doc("The harmonic mean of precision and recall, from F1Counts.")
      .choice("average", averages)
      .attribute("loss", "")
      .expansion(f1_result)
      .example("float64[3, 4] in 1..9, float64[]");

  decision_metric(pack, "AucRows", "metric:auc")
      .doc("For each sample and class: a score, and whether the class is right.")
      .expansion(auc_rows);
  result_op(pack, "Auc", "metric_of_rows:auc")
      .doc("The area under the ROC curve of each class against the rest, averaged, from AucRows.")
      .shape([](Infer& c) {
        c.set(0, {});
        c.expect(0, "sum", {Dim(), Dim(), 2});
      })
      .gradient(zero_gradient)
      .kernel(DType::float64, auc_result)
      .example("float64[9, 3, 2] in 0.1..1, float64[]");
}

}  // namespace tenon
