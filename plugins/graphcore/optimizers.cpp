// PopART's optimizers, which differ from PyTorch's in their first step, their weight decay and their variants.
#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

/// The operands of one weight's update, in the weight's type.
class Update {
 public:
  explicit Update(const Rule& r)
      : weight(r.input(0)),
        gradient(r.input(1) * cast(r.input(4) * r.attribute<double>("gradient_scale"), weight.dtype())),
        rate(cast(r.input(2), weight.dtype())),
        decay(r.attribute<double>("weight_decay")),
        step_(r.input(3)) {
    if (r.attribute_or("decoupled_weight_decay", false)) return;
    gradient = plus_decay(gradient);
    decay = 0;
  }

  Value plus_decay(Value x) const { return decay == 0 ? x : x + decay * weight; }

  /// Replaces the state `name` by formula(state), and gives that.
  template <class F>
  Value advance(const char* name, F formula, double start = 0) const {
    const Value state = variable(name, weight, start);
    return emit("ai.tenon.Assign", {state, formula(state)});
  }

  Value moving_mean(const char* name, double smoothing, Value sample, double start = 0) const {
    return advance(
        name, [&](Value mean) { return smoothing * mean + (1 - smoothing) * sample; }, start);
  }

  /// 1 - beta ^ step
  Value bias_correction(double beta) const {
    return cast(1 - emit("Pow", {scalar(DType::float64, beta), cast(step_, DType::float64)}), weight.dtype());
  }

  Value weight;
  Value gradient;
  Value rate;
  double decay;  ///< that the gradient does not hold yet

 private:
  Value step_;
};

Value root(Value x) { return emit("Sqrt", {x}); }

/// A momentum that is 0 now needs one too, if it may change.
bool has_velocity(const Rule& r) { return r.attribute<double>("momentum") != 0 || r.attribute<bool>("keeps_velocity"); }

Values expand_sgd(Rule& r) {
  const Update u(r);
  const auto momentum = r.attribute<double>("momentum");
  const Value damped = (1 - r.attribute<double>("dampening")) * u.gradient;
  const auto advanced = [&](Value v) { return momentum * v + damped; };
  const Value velocity = has_velocity(r) ? u.advance("velocity", advanced) : damped;
  return u.weight - u.rate * (r.attribute<bool>("nesterov") ? u.gradient + momentum * velocity : velocity);
}

/// min(|weight|, limit) / |direction|, or 1 if any of the three is 0.
Value trust_ratio(Value weight, Value direction, double limit) {
  const Value weight_norm = emit("Min", {reduce("ReduceL2", weight), scalar(weight.dtype(), limit)});
  const Value direction_norm = reduce("ReduceL2", direction);
  return where(emit("And", {weight_norm > 0, direction_norm > 0}), weight_norm / direction_norm, 1);
}

Values expand_adam(Rule& r) {
  const Update u(r);
  const auto mode = r.attribute<std::string_view>("mode");
  const auto beta1 = r.attribute<double>("beta1");
  const auto beta2 = r.attribute<double>("beta2");
  const auto corrected = [&](Value mean, double beta) {
    return mode.ends_with("NoBias") ? mean : mean / u.bias_correction(beta);
  };
  const auto decayed_peak = [&](Value peak) { return emit("Max", {beta2 * peak, emit("Abs", {u.gradient})}); };
  const Value mean = corrected(u.moving_mean("first_moment", beta1, u.gradient), beta1);
  const Value size = mode == "AdaMax"
                         ? u.advance("second_moment", decayed_peak)
                         : root(corrected(u.moving_mean("second_moment", beta2, u.gradient * u.gradient), beta2));
  const Value direction = u.plus_decay(mean / (size + r.attribute<double>("eps")));
  if (!mode.starts_with("Lamb")) return u.weight - u.rate * direction;
  return u.weight - u.rate * trust_ratio(u.weight, direction, r.attribute<double>("max_weight_norm")) * direction;
}

/// The gradient, divided by a measure of its size.
Value adapted_gradient(const Rule& r, const Update& u) {
  const auto mode = r.attribute<std::string_view>("mode");
  const auto alpha = r.attribute<double>("alpha");
  const auto eps = r.attribute<double>("eps");
  const auto as_tensorflow = r.attribute<bool>("tf_variant");
  const Value square = u.gradient * u.gradient;
  if (mode == "AdaGrad")
    return u.gradient / (root(u.advance("squares", [&](Value sum) { return sum + square; })) + eps);

  Value squares = u.moving_mean("squares", alpha, square, as_tensorflow ? 1 : 0);
  if (mode == "AdaDelta") {
    Value delta;
    u.advance("squared_steps", [&](Value mean) {
      delta = u.gradient * root(mean + eps) / root(squares + eps);
      return alpha * mean + (1 - alpha) * delta * delta;
    });
    return delta;
  }
  if (mode == "CenteredRMSProp") {
    const Value mean = u.moving_mean("mean", alpha, u.gradient);
    squares = squares - mean * mean;
  }
  return u.gradient / (as_tensorflow ? root(squares + eps) : root(squares) + eps);
}

Values expand_adaptive(Rule& r) {
  const Update u(r);
  const auto momentum = r.attribute<double>("momentum");
  const auto with_momentum = [&](Value step) {
    return u.advance("velocity", [&](Value v) { return momentum * v + step; });
  };
  const Value step = adapted_gradient(r, u);
  if (!has_velocity(r)) return u.weight - u.rate * u.plus_decay(step);
  // TensorFlow's velocity holds the rate, which its weight decay then lacks.
  if (r.attribute<bool>("tf_variant")) return u.weight - u.plus_decay(with_momentum(u.rate * step));
  return u.weight - u.rate * u.plus_decay(with_momentum(step));
}

Op optimizer(const Pack& pack, const char* name, const char* role, double default_rate) {
  return pack.op("ai.tenon", name, 1)
      .role(role)
      .type("T", DType::float32 | DType::float64)
      .state("weight", "T", 0)
      .input("gradient", "T")
      .input("rate", DType::float64)
      .input("step", DType::int64)
      .input("scale", DType::float64)
      .output("new_weight", "T")
      .attribute("lr", default_rate)
      .attribute("weight_decay", 0.0)
      .attribute("gradient_scale", 1.0);
}

}  // namespace

TENON_OPS(pack) {
  optimizer(pack, "PopartSgd", "optimizer:popart_sgd", 0.1)
      .doc("PopART's SGD, whose velocity starts at 0 and is dampened in the first step too.")
      .attribute("momentum", 0.0)
      .attribute("keeps_velocity", 0)
      .attribute("dampening", 0.0)
      .attribute("nesterov", 0)
      .expansion(expand_sgd);
  optimizer(pack, "PopartAdam", "optimizer:popart_adam", 0.1)
      .doc("PopART's Adam, LAMB and AdaMax.")
      .choice("mode", {"Adam", "AdamNoBias", "Lamb", "LambNoBias", "AdaMax"})
      .attribute("beta1", 0.9)
      .attribute("beta2", 0.999)
      .attribute("eps", 1e-6)
      .attribute("max_weight_norm", 10.0)
      .attribute("decoupled_weight_decay", 1)
      .expansion(expand_adam);
  optimizer(pack, "PopartAdaptive", "optimizer:popart_adaptive", 0.01)
      .doc("PopART's RMSProp, AdaGrad and AdaDelta.")
      .choice("mode", {"RMSProp", "CenteredRMSProp", "AdaGrad", "AdaDelta"})
      .attribute("alpha", 0.99)
      .attribute("momentum", 0.0)
      .attribute("keeps_velocity", 0)
      .attribute("eps", 1e-6)
      .attribute("tf_variant", 0)
      .attribute("decoupled_weight_decay", 1)
      .expansion(expand_adaptive);
}

}  // namespace tenon
