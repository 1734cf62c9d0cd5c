// LAMB, written in standard ops, as a vendor's optimizer can be.
#include "plugins/optim/optimizer.hpp"

namespace tenon {
namespace {

Value assign(Value state, Value value) { return emit("ai.tenon.Assign", {state, value}); }

/// The update of a shard names the replicas that have the rest of the weight.
Value whole_norm(const Rule& r, Value x) {
  constexpr const char* grouping = "__collectiveReplicaGrouping";
  Value squares = reduce("ReduceSumSquare", x);
  if (r.has_attribute(grouping)) {
    squares = emit("ai.graphcore.ReplicatedAllReduce", {squares}, {{grouping, r.attribute<Ints>(grouping)}});
  }
  return emit("Sqrt", {squares});
}

Values expand_lamb(Rule& r) {
  const Value weight = r.input(weight_input);
  const auto setting = [&](int input) { return cast(r.input(input), weight.dtype()); };
  const Values state = moments(r);
  const auto betas = r.attribute<Floats>("betas");
  const Value gradient = r.input(gradient_input) * setting(scale_input);
  const auto corrected_mean = [&](int moment, Value sample) {
    const Value mean = assign(state[moment], state[moment] + (1 - betas[moment]) * (sample - state[moment]));
    const Value decayed =
        emit("Pow", {scalar(DType::float64, betas[moment]), cast(r.input(step_input), DType::float64)});
    return mean / cast(1 - decayed, weight.dtype());
  };
  const Value deviation = emit("Sqrt", {corrected_mean(1, gradient * gradient)}) + non_negative(r, "eps");
  const Value direction = corrected_mean(0, gradient) / deviation + non_negative(r, "weight_decay") * weight;
  const Value weight_norm = whole_norm(r, weight);
  const Value direction_norm = whole_norm(r, direction);
  const Value trust = where(emit("And", {weight_norm > 0, direction_norm > 0}), weight_norm / direction_norm, 1);
  return weight - setting(rate_input) * trust * direction;
}

}  // namespace

TENON_OPS(pack) {
  optimizer_signature(pack.op("ai.tenon", "Lamb", 1))
      .doc("Adam's step, scaled for each weight by the weight's norm over the step's.")
      .role("optimizer:lamb")
      .role("sharded_optimizer:lamb")
      .attribute("lr", 1e-3)
      .attribute("betas", Floats{0.9, 0.999})
      .attribute("eps", 1e-6)
      .attribute("weight_decay", 0.0)
      .expansion(expand_lamb);

  pack.op("ai.tenon", "Assign", 1)
      .doc("Gives value, which in a training step also becomes the content of variable.")
      .state("variable", "T", 0)
      .input("value", "T")
      .output("result", "T")
      .type("T", any_type)
      .expansion([](Rule& r) { return r.input(1); });
}

}  // namespace tenon
