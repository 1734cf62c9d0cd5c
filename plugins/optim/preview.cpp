// The optimizers of ai.onnx.preview.training, which a file holds as nodes with their state as inputs and outputs.
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// One tensor's part of a step. The gradient has the penalty's in it.
struct PreviewStep {
  Value rate;
  Value count;  // of the updates before this one
  Value x;
  Value gradient;
  Values state;
};

/// After the rate and the count come all tensors, then all their gradients, and then each kind of state. The outputs
/// are grouped alike. `update` gives one tensor's new value and state.
Op preview_optimizer(const Pack& pack, const char* name, int states,
                     Values (*update)(const Rule&, const PreviewStep&)) {
  const auto expand = [=](Rule& r) {
    const int tensors = (r.input_count() - 2) / (2 + states);
    require(r.input_count() == 2 + tensors * (2 + states) && r.output_count() == tensors * (1 + states), "it has ",
            r.input_count(), " inputs and ", r.output_count(), " outputs, but each tensor needs ", 2 + states, " and ",
            1 + states, ", after R and T");
    Values results(r.output_count());
    for (int i = 0; i < tensors; ++i) {
      const Value x = r.input(2 + i);
      PreviewStep step{.rate = cast(r.input(0), x.dtype()),
                       .count = cast(r.input(1), x.dtype()),
                       .x = x,
                       .gradient = r.input(2 + tensors + i) + r.attribute<double>("norm_coefficient") * x};
      for (int k = 0; k < states; ++k) step.state.push_back(r.input(2 + (2 + k) * tensors + i));
      const Values updated = update(r, step);
      for (int k = 0; k <= states; ++k) results[k * tensors + i] = updated[k];
    }
    return results;
  };
  const TypeSet reals = DType::float32 | DType::float64;
  return pack.op("ai.onnx.preview.training", name, 1)
      .type("T3", reals)
      .input("R", reals)
      .input("T", DType::int64)
      .input("inputs", "T3", param::variadic)
      .output("outputs", "T3", param::variadic)
      .attribute("norm_coefficient", 0.0F)
      .expansion(expand);
}

Values preview_momentum(const Rule& r, const PreviewStep& s) {
  const auto alpha = r.attribute<double>("alpha");
  const Value velocity = alpha * s.state[0] + where(s.count > 0, r.attribute<double>("beta") * s.gradient, s.gradient);
  const bool looks_ahead = r.attribute<std::string_view>("mode") == "nesterov";
  return {s.x - s.rate * (looks_ahead ? s.gradient + alpha * velocity : velocity), velocity};
}

Values preview_adagrad(const Rule& r, const PreviewStep& s) {
  const Value rate = s.rate / (1 + s.count * r.attribute<double>("decay_factor"));
  const Value squares = s.state[0] + s.gradient * s.gradient;
  return {s.x - rate * s.gradient / (emit("Sqrt", {squares}) + r.attribute<double>("epsilon")), squares};
}

Values preview_adam(const Rule& r, const PreviewStep& s) {
  const auto alpha = r.attribute<double>("alpha");
  const auto beta = r.attribute<double>("beta");
  const Value mean = alpha * s.state[0] + (1 - alpha) * s.gradient;
  const Value squares = beta * s.state[1] + (1 - beta) * s.gradient * s.gradient;
  const auto share_seen = [&](double decay) {
    return where(s.count > 0, 1 - emit("Pow", {scalar(s.x.dtype(), decay), s.count}), 1);
  };
  const Value rate = s.rate * emit("Sqrt", {share_seen(beta)}) / share_seen(alpha);
  const Value moved = s.x - rate * mean / (emit("Sqrt", {squares}) + r.attribute<double>("epsilon"));
  return {(1 - r.attribute<double>("norm_coefficient_post")) * moved, mean, squares};
}

}  // namespace

TENON_OPS(pack) {
  pack.know_opset("ai.onnx.preview.training", 1);
  preview_optimizer(pack, "Momentum", 1, preview_momentum)
      .doc("One step of gradient descent with momentum.")
      .required<float>("alpha")
      .required<float>("beta")
      .choice("mode", {"standard", "nesterov"});
  preview_optimizer(pack, "Adagrad", 1, preview_adagrad)
      .doc("One step of Adagrad.")
      .attribute("decay_factor", 0.0F)
      .attribute("epsilon", 1e-6F);
  preview_optimizer(pack, "Adam", 2, preview_adam)
      .doc("One step of Adam.")
      .attribute("alpha", 0.9F)
      .attribute("beta", 0.999F)
      .attribute("epsilon", 1e-6F)
      .attribute("norm_coefficient_post", 0.0F);
}

}  // namespace tenon
