// Losses over classes: ONNX's, Graphcore's and those of session files, as ai.tenon.ClassLoss and its kin.
#include <cmath>
#include <numeric>

#include "plugins/losses/classes.hpp"

namespace tenon {
namespace {

struct WeightedLoss {
  Value loss;
  Value weight;  // what a mean divides by
};

/// `weights` is absent or has an entry for each class.
Value total_weight(Value labels, Value weights, DType dtype) {
  if (!weights) return count_kept(labels, dtype);
  // The ignored label, -1, finds the zero at the end.
  return sum(emit("Gather", {concat({weights, constant(dtype, {1}, Floats{0})}), labels}));
}

/// The attributes are ClassLoss's.
WeightedLoss labelled_loss(const Rule& node, Value weights, const Attributes& attributes) {
  const int axis = class_axis_of(node);
  const Value scores = classes_last(widen(node.input(0)), axis);
  const Value labels = labels_of(node, node.input(1), axis);
  const Value loss = emit("ai.tenon.ClassLoss", {scores, labels, weights}, attributes);
  return {loss, total_weight(labels, weights, scores.dtype())};
}

Value onnx_loss(const Rule& node, bool softmax) {
  const auto reduction = node.attribute<std::string_view>("reduction");
  const Value weights = node.input(2) ? widen(node.input(2)) : Value();
  const auto [loss, weight] =
      labelled_loss(node, weights, {{"softmax", softmax}, {"reduction", reduction == "none" ? "none" : "sum"}});
  return cast(reduction == "mean" ? loss / weight : loss, node.input(0).dtype());
}

Value class_weights(const Rule& node) { return vector_attribute(node, "weight", widen(node.input(0)).dtype()); }

Values session_loss(const Rule& node, const Attributes& attributes) {
  const auto [loss, weight] = labelled_loss(node, class_weights(node), attributes);
  return session_outputs(node, loss, weight);
}

Values cross_entropy(Rule& node) {
  const auto smoothing = node.attribute<double>("label_smoothing");
  require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, ", but must be between 0 and 1");
  if (!has_probabilities(node)) return session_loss(node, {{"label_smoothing", smoothing}});

  const auto ignored = node.attribute<int64_t>("ignore_index");
  require(ignored < 0, "ignore_index is ", ignored, ", but a target of class probabilities has no labels to ignore");
  const int axis = class_axis_of(node);
  const Value logits = classes_last(widen(node.input(0)), axis);
  const Value classes = cast(squeeze(shape_of(logits, -1), {0}), logits.dtype());
  Value target = classes_last(fit_target(node.input(1), widen(node.input(0))), axis);
  if (smoothing > 0) target = target * (1 - smoothing) + smoothing / classes;
  if (const Value weights = class_weights(node)) {
    target = target * fit_target(weights, expand(scalar(logits.dtype(), 0), shape_of(logits, -1)));
  }
  return session_outputs(node, -sum(target * emit("LogSoftmax", {logits})), count_of(logits) / classes);
}

/// With p the label's probability, (1 - p)^gamma times its cross-entropy.
Values focal_loss(Rule& node) {
  const int axis = class_axis_of(node);
  const Value scores = classes_last(widen(node.input(0)), axis);
  const Value labels = labels_of(node, node.input(1), axis);
  const Value entropy = emit("ai.tenon.ClassLoss", {scores, labels}, {{"reduction", "none"}});
  const Value factor = focal_factor(node, 1 - emit("Exp", {-entropy}));
  const Value weights = class_weights(node);
  const Value losses =
      weights ? emit("ai.tenon.ClassLoss", {scores, labels, weights}, {{"reduction", "none"}}) : entropy;
  return session_outputs(node, sum(factor * losses), total_weight(labels, weights, scores.dtype()));
}

Values graphcore_nll(Rule& node) {
  const Value probs = node.input(0);
  // Among uint32 labels, a negative ignoreIndex stands for its two's complement.
  const Value label = node.input(1);
  const bool wraps = label.dtype() == DType::uint32 && node.attribute_or<int64_t>("ignoreIndex", 0) < 0;
  const Value labels = labels_of(node, wraps ? cast(label, DType::int32) : label, -1, "ignoreIndex");
  const Value at = unsqueeze(labels, {-1});
  Value picked = widen(squeeze(emit("GatherElements", {probs, at}, {{"axis", -1}}), {-1}));
  if (!node.attribute<bool>("inputIsLogProbability")) {
    constexpr double least_half = 6.104e-5;
    const Attributes half_floors = {{"floor", least_half}, {"gradient_floor", least_half}};
    picked = emit("ai.tenon.FlooredLog", {picked}, probs.dtype() == DType::float16 ? half_floors : Attributes());
  }
  const Value count = emit("Max", {count_kept(labels, picked.dtype()), scalar(picked.dtype(), 1)});
  return cast(graphcore_reduce(node, where(labels >= 0, -picked, 0), count), probs.dtype());
}

Value floored(const Rule& node, const char* floor) {
  return emit("Max", {node.input(0), scalar(node.input(0).dtype(), node.attribute<double>(floor))});
}

template <class T>
void floored_log(Call& call) {
  const auto floor = call.attribute<T>("floor");
  const T* x = call.in<T>(0);
  std::transform(x, x + call.input(0).count(), call.out<T>(0), [&](T p) { return std::log(std::max(p, floor)); });
}

Op onnx_schema(Op op, const char* scores, const char* labels, const char* weights) {
  return op.type("T", floats)
      .input(scores, "T")
      .input(labels, DType::int32 | DType::int64)
      .input(weights, "T", param::optional | param::setting)
      .optional<int64_t>("ignore_index")
      .choice("reduction", {"mean", "sum", "none"});
}

}  // namespace

/// ONNX's ops have no such attribute, and keep their classes on axis 1.
int class_axis_of(const Rule& node) {
  return normalize_axis(node.attribute_or<int64_t>("class_axis", 1), node.input(0).rank());
}

Value classes_last(Value x, int axis) {
  if (axis == x.rank() - 1) return x;
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return transpose(x, order);
}

Value labels_of(const Rule& node, Value target, int axis, const char* ignore_index) {
  Attributes attributes = {{"class_axis", axis}};
  if (node.has_attribute(ignore_index)) attributes.emplace_back("ignore_index", node.attribute<int64_t>(ignore_index));
  return emit("ai.tenon.Labels", {target, node.input(0)}, attributes);
}

Value count_kept(Value labels, DType dtype) { return cast(sum(cast(labels >= 0, DType::int64)), dtype); }

/// A class axis of size 1 holds labels.
bool has_probabilities(const Rule& node) {
  const Value target = node.input(1);
  if (target.rank() != node.input(0).rank()) return false;
  const Dim classes = target.dim(class_axis_of(node));
  return classes.known() ? classes.raw() != 1 : floats.contains(target.dtype());
}

Op labelled_schema(const Op& op) { return op.attribute("class_axis", 1).attribute("ignore_index", torch_ignore_index); }

TENON_OPS(pack) {
  onnx_schema(pack.op("SoftmaxCrossEntropyLoss", 12), "scores", "labels", "weights")
      .doc("Minus the log of each label's softmax probability, weighted by its class and reduced.")
      .output("output", "T")
      .output("log_prob", "T", param::optional)
      .expansion([](Rule& node) -> Values {
        return {onnx_loss(node, true), emit("LogSoftmax", {node.input(0)}, {{"axis", 1}})};
      })
      .example("[5, 19], [5] in 0..18, [19] in 0.5..1 -> 2");

  onnx_schema(pack.op("NegativeLogLikelihoodLoss", 12), "input", "target", "weight")
      .doc("Minus each label's log probability, weighted by its class and reduced.")
      .output("loss", "T")
      .expansion([](Rule& node) { return onnx_loss(node, false); })
      .example("[5, 19], [5] in 0..18, [19] in 0.5..1");

  labelled_schema(session_op(pack, "CrossEntropyLoss", "loss:cross_entropy"))
      .doc("The cross-entropy of softmax(output) with labels, or with class probabilities.")
      .optional<Floats>("weight")
      .attribute("label_smoothing", 0.0)
      .choice("reduction", {"mean", "sum"})
      .expansion(cross_entropy);

  labelled_schema(session_op(pack, "NllLoss", "loss:nll"))
      .doc("Minus each label's log probability.")
      .optional<Floats>("weight")
      .choice("reduction", {"mean", "sum"})
      .expansion([](Rule& node) {
        return session_loss(node, {{"softmax", false}});
      })
      .example("[5, 19], int64[5] in 0..18");

  labelled_schema(session_op(pack, "FocalLoss", "loss:focal"))
      .doc("The cross-entropy with each label, times (1 - its probability)^gamma.")
      .attribute("gamma", 2.0)
      .optional<Floats>("weight")
      .choice("reduction", {"mean", "sum"})
      .expansion(focal_loss)
      .example("[5, 19], int64[5] in 0..18");

  graphcore_loss(pack, "Nll")
      .doc("Minus the log of each label's probability, with the classes on the last axis.")
      .input("probs", "T")
      .input("label", integers)
      .output("loss", "T")
      .optional<int64_t>("ignoreIndex")
      .attribute("inputIsLogProbability", 0)
      .expansion(graphcore_nll);

  pack.op("ai.tenon", "FlooredLog", 1)
      .doc("log(max(x, floor)), with the gradient 1 / max(x, gradient_floor), which still lifts an x under the floor.")
      .type("T", floats)
      .input("x", "T")
      .output("y", "T")
      .attribute("floor", 1e-7)
      .attribute("gradient_floor", 1e-10)
      .shape(like_input)
      .gradient([](Gradient& g) { g.set(0, g.output_grad(0) / floored(g, "gradient_floor")); })
      .expansion([](Rule& node) { return emit("Log", {floored(node, "floor")}); })
      .kernel<float>(floored_log<float>)
      .kernel<double>(floored_log<double>)
      .example("[2, 19] in 0.1..1");
}

}  // namespace tenon
