// Gathers what follows a convolution into it: arithmetic per channel, such as batch normalization, into its filters and
// bias; then a residual and an activation into its epilogue.
#include "plugins/common/patterns.hpp"
#include "plugins/nn/convolution/channels_last.hpp"

namespace tenon {
namespace {

/// The one node that reads a value, as `value op other`.
struct Step {
  explicit Step(Value value) {
    if (!value.used_once()) return;
    const Node reader = value.consumers()[0];
    if (!reader) return;
    const bool is_left = reader.input(0) == value;
    if (!is_left && !reader.is("Add") && !reader.is("Mul")) return;
    node = reader;
    other = reader.input(is_left ? 1 : 0);
  }

  bool scales() const { return node.is("Mul") || node.is("Div"); }
  bool shifts() const { return node.is("Add") || node.is("Sub"); }

  Node node;
  Value other;
};

/// Folding a factor of 0 or of an extreme size would change where infinities and NaNs arise.
bool is_moderate(Value factor) {
  if (!factor.constant()) return false;
  const auto items = factor.constant().to_vector<float>();
  return std::all_of(items.begin(), items.end(), [](float x) { return std::abs(x) > 1e-20F && std::abs(x) < 1e20F; });
}

std::optional<ConvActivation> activation_of(const Node& node) {
  using Kind = ConvActivation::Kind;
  if (node.is("Relu")) return ConvActivation{Kind::clip, 0};
  if (node.is("HardSwish")) return ConvActivation{Kind::hard_swish, 1.0F / 6, 0.5F};
  if (node.is("LeakyRelu")) return ConvActivation{Kind::leaky_relu, node.attribute<float>("alpha")};
  if (node.is("Swish")) return ConvActivation{Kind::swish, node.attribute<float>("alpha")};
  if (node.is("Sigmoid")) return ConvActivation{Kind::sigmoid};
  if (node.is("Gelu"))
    return ConvActivation{Kind::gelu, node.attribute<std::string_view>("approximate") == "tanh" ? 1.0F : 0};
  if (!node.is("Clip")) return std::nullopt;
  const std::optional<double> low = constant_number(node.input(1));
  const std::optional<double> high = constant_number(node.input(2));
  if (!low || !high) return std::nullopt;
  return ConvActivation{Kind::clip, static_cast<float>(*low), static_cast<float>(*high)};
}

/// A convolution, and the nodes after it that it has taken in so far.
class Fusion {
 public:
  explicit Fusion(const Rule& conv) : conv_(conv), result_(conv.output(0)), epilogue_{conv.input(2)} {}

  void take_channel_arithmetic() {
    for (Step step(result_); step.scales() || step.shifts(); step = advance(step)) {
      if (!is_per_channel(step.other)) return;
      if (step.scales() && !(conv_.input(1).constant() && is_moderate(step.other))) return;
      const Value channels = ints({conv_.input(1).size(0)});
      const Value operand = expand(reshape(step.other, ints({-1})), channels);
      const auto apply = [&](Value x, double absent) {
        return emit(step.node.op_type(), {x ? x : scalar(DType::float32, absent), operand});
      };
      if (step.scales()) gain_ = apply(gain_, 1);
      if (step.shifts() || epilogue_.bias) epilogue_.bias = apply(epilogue_.bias, 0);
    }
  }

  void take_residual() {
    const Step step(result_);
    if (!step.node.is("Add") || !same_dims(step.other, result_)) return;
    epilogue_.residual = step.other;
    advance(step);
  }

  /// With the arithmetic by single numbers that follows it.
  void take_activation() {
    Step step(result_);
    const std::optional<ConvActivation> found = activation_of(step.node);
    if (!found) return;
    ConvActivation& activation = epilogue_.activation = *found;
    for (step = advance(step); step.scales() || step.shifts(); step = advance(step)) {
      if (!scalar_beside(step.other, result_) || !is_moderate(step.other)) return;
      const auto number = step.other.constant().scalar<float>();
      if (step.shifts()) {
        activation.shift += step.node.is("Add") ? number : -number;
      } else {
        for (float* part : {&activation.scale, &activation.shift})
          *part = step.node.is("Mul") ? *part * number : *part / number;
      }
    }
  }

  Value finish() const {
    Value filter = conv_.input(1);
    if (gain_) filter = filter * along_first_axis(gain_, filter.rank());
    const Value fused = packed_conv(conv_, filter, epilogue_);
    if (result_ != conv_.output(0)) replace(result_, fused);
    return fused;
  }

 private:
  Step advance(const Step& taken) {
    result_ = taken.node.output(0);
    return Step(result_);
  }

  bool is_per_channel(Value x) const { return fits_into(x, result_) && x.dims().product(0, x.rank() - 1) == 1; }

  const Rule& conv_;
  Value result_;
  Value gain_;
  ConvEpilogue epilogue_;
};

Values fuse_conv(Rule& r) {
  if (r.device() != "cpu" || r.input(0).dtype() != DType::float32) return {};
  if (!r.input(1).has_shape() || r.input(1).count() == 0 || !r.output(0).has_rank()) return {};
  Fusion fusion(r);
  fusion.take_channel_arithmetic();
  fusion.take_residual();
  fusion.take_activation();
  return fusion.finish();
}

/// The factor f, if gate is f clip(x + 3, 0, 6) and nothing else reads it; otherwise 0.
double hard_gate_factor(Value gate, Value x) {
  const Scaled scaled = without_factors(gate);
  const Node node = scaled.value.used_once() ? scaled.value.producer() : Node();
  if (node.is("HardSigmoid") && node.input(0) == x) {
    const bool fits = node.attribute<float>("alpha") == 1.0F / 6 && node.attribute<float>("beta") == 0.5F;
    return fits ? scaled.factor / 6 : 0;
  }
  if (!node.is("Clip") || constant_number(node.input(1)) != 0 || constant_number(node.input(2)) != 6) return 0;
  const Node sum = node.input(0).producer("Add");
  return sum && sum.input(0) == x && scalar_beside(sum.input(1), x) == 3 ? scaled.factor : 0;
}

/// Before opset 14, exporters spelt HardSwish out.
Values recognize_hard_swish(Rule& r) {
  if (r.output(0).dtype() != DType::float32) return {};
  for (int side = 0; side < 2; ++side) {
    const double factor = 6 * hard_gate_factor(r.input(1 - side), r.input(side));
    if (factor == 0) continue;
    const Value y = emit("HardSwish", {r.input(side)});
    return static_cast<float>(factor) == 1 ? y : y * factor;
  }
  return {};
}

}  // namespace

TENON_OPS(pack) {
  pack.rewrite("HardSwish", "Mul", Stage::simplify, recognize_hard_swish);
  pack.rewrite("fused convolution", "ai.tenon.ChannelsLastConv", Stage::fuse, fuse_conv);
}

}  // namespace tenon
