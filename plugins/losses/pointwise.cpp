// Losses that compare an output with its target element by element.
#include "plugins/losses/rules.hpp"

namespace tenon {
namespace {

using Pointwise = Value (*)(const Rule& node, Value output, Value target);

Value squared_error(const Rule&, Value output, Value target) {
  const Value error = output - target;
  return error * error;
}

Value absolute_error(const Rule&, Value output, Value target) { return emit("Abs", {output - target}); }

/// -pos_weight y log(sigmoid(x)) - (1 - y) log(1 - sigmoid(x)), through softplus, which neither overflows nor cancels.
Value binary_cross_entropy(const Rule& node, Value logits, Value target) {
  Value positive = target * emit("Softplus", {-logits});
  if (const Value pos_weight = vector_attribute(node, "pos_weight", logits.dtype())) positive = positive * pos_weight;
  Value losses = positive + (1 - target) * emit("Softplus", {logits});
  if (const Value weight = vector_attribute(node, "weight", logits.dtype())) losses = losses * weight;
  // Refuses weights that are longer than the last axis, and so have widened it.
  return fit_target(losses, logits);
}

Value same_side(const Rule&, Value logits, Value target) {
  return cast(equal(logits > 0, target > 0.5), logits.dtype());
}

/// The expansion that sums a formula over the elements.
Replacement summed(Pointwise formula) {
  return [formula](Rule& node) {
    const Value output = widen(node.input(0));
    return session_outputs(node, sum(formula(node, output, fit_target(node.input(1), output))), count_of(output));
  };
}

Values reduced(const Rule& node, Value losses) {
  return cast(graphcore_reduce(node, losses, count_of(losses)), node.input(0).dtype());
}

}  // namespace

TENON_OPS(pack) {
  session_op(pack, "MseLoss", "loss:mse")
      .doc("The squared difference between output and target.")
      .choice("reduction", {"mean", "sum"})
      .expansion(summed(squared_error));

  session_op(pack, "L1Loss", "loss:l1")
      .doc("The absolute difference between output and target.")
      .choice("reduction", {"mean", "sum"})
      .expansion(summed(absolute_error));

  session_op(pack, "BceWithLogitsLoss", "loss:bce_with_logits")
      .doc("The binary cross-entropy of sigmoid(output); both kinds of weight run along the last axis.")
      .optional<Floats>("weight")
      .optional<Floats>("pos_weight")
      .choice("reduction", {"mean", "sum"})
      .expansion(summed(binary_cross_entropy));

  session_op(pack, "BinaryAccuracy", "metric:binary_accuracy")
      .doc("The share of logits that are positive exactly where the target is over one half.")
      .expansion(summed(same_side));

  graphcore_loss(pack, "L1")
      .doc("Reduces lambda * |x|.")
      .input("x", "T")
      .output("loss", "T")
      .required<float>("lambda")
      .expansion([](Rule& node) {
        return reduced(node, emit("Abs", {widen(node.input(0))}) * node.attribute<double>("lambda"));
      })
      .example("[3, 5] <lambda = 0.5>");

  graphcore_loss(pack, "IdentityLoss").doc("Reduces x.").input("x", "T").output("loss", "T").expansion([](Rule& node) {
    return reduced(node, widen(node.input(0)));
  });
}

}  // namespace tenon
