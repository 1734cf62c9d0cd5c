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

/// Half the squared error up to delta, and a straight line from there.
Value huber_error(const Rule& node, Value output, Value target) {
  const auto delta = node.attribute<double>("delta");
  require(delta > 0, "delta is ", delta, ", but must be positive");
  const Value error = output - target;
  const Value size = emit("Abs", {error});
  return where(size < delta, error * error * 0.5, (size - delta / 2) * delta);
}

/// -pos_weight y log(sigmoid(x)) - (1 - y) log(1 - sigmoid(x)), through softplus, which neither overflows nor cancels.
Value binary_cross_entropy(const Rule& node, Value logits, Value target) {
  Value positive = target * emit("Softplus", {-logits});
  if (const Value pos_weight = vector_attribute(node, "pos_weight", logits.dtype())) positive = positive * pos_weight;
  Value losses = positive + (1 - target) * emit("Softplus", {logits});
  if (const Value weight = vector_attribute(node, "weight", logits.dtype())) losses = losses * weight;
  // Refuses weights that are longer than the last axis, and so have widened it.
  return fit_target(losses, logits);
}

/// As torchvision's sigmoid_focal_loss, where a negative alpha weighs both classes alike.
Value sigmoid_focal(const Rule& node, Value logits, Value target) {
  const auto mixed = [&](Value if_true, Value if_false) { return target * if_true + (1 - target) * if_false; };
  const Value entropy = mixed(emit("Softplus", {-logits}), emit("Softplus", {logits}));
  const Value losses = focal_factor(node, mixed(emit("Sigmoid", {-logits}), emit("Sigmoid", {logits}))) * entropy;
  const auto alpha = node.attribute<double>("alpha");
  require(alpha <= 1, "alpha is ", alpha, ", but must be at most 1");
  return alpha < 0 ? losses : losses * (target * alpha + (1 - target) * (1 - alpha));
}

/// The sum of q (log q - log p), where the output is log p, and the target q or log q.
Values kl_divergence(Rule& node) {
  const auto temperature = node.attribute<double>("temperature");
  const bool takes_logits = node.attribute<bool>("from_logits");
  require(temperature == 1 || (takes_logits && temperature > 0), "temperature is ", temperature,
          ", but must be positive, and needs from_logits");
  const auto normalized = [&](Value x) { return takes_logits ? emit("LogSoftmax", {x / temperature}) : x; };
  const Value output = widen(node.input(0));
  const Value target = fit_target(node.input(1), output);
  const bool is_log = node.attribute<bool>("log_target");
  const Value q = is_log ? emit("Exp", {normalized(target)}) : target;
  const Value is_absent = equal(q, scalar(q.dtype(), 0));
  const Value log_q = is_log ? normalized(target) : emit("Log", {where(is_absent, 1, q)});
  const Value total = sum(q * where(is_absent, 0, log_q - normalized(output)));
  if (node.attribute<std::string_view>("reduction") != "batchmean")
    return session_outputs(node, total, count_of(output));
  const DType dtype = node.input(0).dtype();
  return {cast(total, dtype), cast(squeeze(shape_of(output, 0, 1), {0}), dtype)};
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

/// The loss of integers is computed with fractions, and then truncated.
Value as_real(Value x) { return integers.contains(x.dtype()) ? cast(x, DType::float64) : widen(x); }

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

  session_op(pack, "HuberLoss", "loss:huber")
      .doc("Half the squared difference between output and target, which from delta on grows linearly.")
      .attribute("delta", 1.0)
      .choice("reduction", {"mean", "sum"})
      .expansion(summed(huber_error));

  session_op(pack, "SigmoidFocalLoss", "loss:sigmoid_focal")
      .doc("The binary cross-entropy of sigmoid(output), times (1 - the target's probability)^gamma.")
      .attribute("alpha", 0.25)
      .attribute("gamma", 2.0)
      .choice("reduction", {"mean", "sum"})
      .expansion(summed(sigmoid_focal))
      .example("[5, 3], [5, 3] in 0.1..0.9");

  session_op(pack, "KlDivLoss", "loss:kl_div")
      .doc("The Kullback-Leibler divergence of the target from the distribution whose logarithm is the output.")
      .attribute("log_target", 0)
      .attribute("from_logits", 0)
      .attribute("temperature", 1.0)
      .choice("reduction", {"mean", "batchmean", "sum"})
      .expansion(kl_divergence)
      .example("[5, 3], [5, 3] in 0.1..0.9");

  session_op(pack, "AbsoluteError", "metric:mae")
      .role("minimized_metric:mae")
      .doc("The mean absolute difference between output and target.")
      .expansion(summed(absolute_error));

  session_op(pack, "SquaredError", "metric:rmse")
      .role("minimized_metric:rmse")
      .doc("The mean squared difference between output and target.")
      .expansion(summed(squared_error));
  result_op(pack, "RootMean", "metric_of_sums:rmse")
      .doc("sqrt(sum / weight)")
      .expansion([](Rule& node) { return emit("Sqrt", {node.input(0) / node.input(1)}); })
      .example("float64[] in 1..2, float64[] in 1..2");

  session_op(pack, "BinaryAccuracy", "metric:binary_accuracy")
      .doc("The share of logits that are positive exactly where the target is over one half.")
      .expansion(summed(same_side));

  graphcore_loss(pack, "L1", numbers)
      .doc("Reduces lambda * |x|.")
      .input("x", "T")
      .output("loss", "T")
      .required<float>("lambda")
      .expansion([](Rule& node) {
        return reduced(node, emit("Abs", {as_real(node.input(0))}) * node.attribute<double>("lambda"));
      })
      .example("[3, 5] <lambda = 0.5>");

  graphcore_loss(pack, "IdentityLoss", numbers)
      .doc("Reduces x.")
      .input("x", "T")
      .output("loss", "T")
      .expansion([](Rule& node) { return reduced(node, as_real(node.input(0))); });
}

}  // namespace tenon
