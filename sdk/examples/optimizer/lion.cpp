// An optimizer, Lion (Chen and others, 2023), for `optimizer: {type: lion, lr: 1e-4}` in a session file. It is
// written in standard ops, so it runs on every device, and its momentum is saved in checkpoints.
#include <tenon/pack.hpp>

using namespace tenon;

/// w -= rate (sign(beta1 m + (1 - beta1) g) + weight_decay w);  m = beta2 m + (1 - beta2) g
static Values lion(Rule& r) {
  const auto betas = r.attribute<Floats>("betas");
  require(betas.size() == 2, "betas is ", betas, ", but two numbers are expected");
  const Value weight = r.input(0);
  const Value gradient = r.input(1) * cast(r.input(4), weight.dtype());
  const Value momentum = variable("momentum", weight);
  const Value direction = emit("Sign", {betas[0] * momentum + (1 - betas[0]) * gradient});
  emit("ai.tenon.Assign", {momentum, betas[1] * momentum + (1 - betas[1]) * gradient});
  return weight - cast(r.input(2), weight.dtype()) * (direction + r.attribute<double>("weight_decay") * weight);
}

TENON_OPS(pack) {
  pack.op("com.acme", "Lion", 1)
      .role("optimizer:lion")
      .state("weight", "T", 0)
      .input("gradient", "T")
      .input("rate", DType::float64)  // lr, times the schedule's factor
      .input("step", DType::int64)
      .input("scale", DType::float64)  // of the gradient, from accumulating and clipping
      .output("new_weight", "T")
      .type("T", floats)
      .attribute("lr", 1e-4)
      .attribute("betas", Floats{0.9, 0.99})
      .attribute("weight_decay", 0.0)
      .expansion(lion);
}
