// Activation functions. Where one has a corner, its gradient there is PyTorch's.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "plugins/math/elementwise.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
/// The tanh form of Gelu is x sigmoid(gelu_linear x + gelu_cubic x^3).
constexpr double gelu_linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double gelu_cubic = 0.044715 * gelu_linear;
constexpr double normal_peak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

Parameters read_alpha(const AttributeReader& node) { return {node.attribute<double>("alpha")}; }
Parameters read_alpha_and_beta(const AttributeReader& node) {
  return {node.attribute<double>("alpha"), node.attribute<double>("beta")};
}
Parameters read_approximation(const AttributeReader& node) {
  return {node.attribute<std::string_view>("approximate") == "tanh" ? 1.0 : 0.0};
}

/// Keeps NaN, and gives `high` if the bounds cross.
constexpr auto clip = []<class T>(T x, T low, T high) -> T {
  const T raised = x < low ? low : x;
  return raised > high ? high : raised;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// x times a gate that closes faster than x grows.
template <class T>
T gated(T x, T gate) {
  return gate == 0 ? 0 : x * gate;
}

double gelu_gate(double x, Parameters p) {
  return p.alpha == 0 ? std::erfc(-x / std::numbers::sqrt2) / 2 : sigmoid(x * (gelu_linear + gelu_cubic * x * x));
}

Values expand_gelu_slope(Rule& r) {
  const Value x = r.input(0);
  if (read_approximation(r).alpha == 0) {
    return 0.5 * (1 + emit("Erf", {x / std::numbers::sqrt2})) + normal_peak * x * emit("Exp", {-0.5 * x * x});
  }
  const Value gate = emit("Sigmoid", {x * (gelu_linear + gelu_cubic * x * x)});
  return gate + x * gate * (1 - gate) * (gelu_linear + 3 * gelu_cubic * x * x);
}

void define_smooth_activations(const Pack& pack) {
  const VectorLoops& fast = vector_loops();
  unary(pack, "Sigmoid", 6, x_to_y, floats, transcendental(fast.sigmoid, [](double x) { return sigmoid(x); }))
      .doc("1 / (1 + exp(-X))")
      .gradient(derivative([](Value dy, Value, Value y) { return dy * y * (1 - y); }));

  unary(pack, "Tanh", 6, input_to_output, floats, transcendental(fast.tanh, [](double x) { return std::tanh(x); }))
      .doc("The hyperbolic tangent.")
      .gradient(derivative([](Value dy, Value, Value y) { return dy * (1 - y * y); }));

  const auto softplus = [](double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); };
  unary(pack, "Softplus", 1, x_to_y, floats, transcendental(fast.softplus, softplus))
      .doc("log(1 + exp(X))")
      .gradient(derivative([](Value dy, Value x, Value) { return dy * emit("Sigmoid", {x}); }));

  unary_signature(pack.op("Softsign", 1), input_to_output, floats).doc("x / (1 + |x|)").expansion([](Rule& r) {
    return r.input(0) / (1 + emit("Abs", {r.input(0)}));
  });

  unary_signature(pack.op("Mish", 18), x_to_y, floats).doc("X tanh(softplus(X))").expansion([](Rule& r) {
    return r.input(0) * emit("Tanh", {emit("Softplus", {r.input(0)})});
  });

  const auto swish = [](double x, Parameters p) { return gated(x, sigmoid(p.alpha * x)); };
  unary(pack, "Swish", 24, x_to_y, floats, with_parameters(read_alpha, transcendental(fast.swish, swish)))
      .doc("X sigmoid(alpha X)")
      .attribute("alpha", 1.0F)
      .gradient([](Gradient& g) {
        const Value scaled = g.input(0) * g.attribute<double>("alpha");
        const Value gate = emit("Sigmoid", {scaled});
        g.set(0, g.output_grad(0) * gate * (1 + scaled * (1 - gate)));
      });

  const auto gelu = [](double x, Parameters p) { return gated(x, gelu_gate(x, p)); };
  unary(pack, "Gelu", 20, x_to_y, floats, with_parameters(read_approximation, transcendental(fast.gelu, gelu)))
      .doc("X times the normal distribution function of X, or its approximation by tanh.")
      .choice("approximate", {"none", "tanh"})
      .gradient(
          [](Gradient& g) { g.set(0, g.output_grad(0) * emit("ai.tenon.GeluSlope", {g.input(0)}, g.attributes())); })
      .example("(float[2, 19] x) => (float[2, 19] y) { s = Sigmoid(x)  y = Mul(x, s) }");

  unary(pack, "ai.tenon.GeluSlope", 1, x_to_y, floats,
        with_parameters(read_approximation, float32_loop(fast.gelu_slope)))
      .doc("The derivative of Gelu.")
      .choice("approximate", {"none", "tanh"})
      .expansion(expand_gelu_slope);
}

void define_exponential_units(const Pack& pack) {
  const auto elu = [](double x, Parameters p) { return x > 0 ? x : p.alpha * std::expm1(x); };
  unary(pack, "Elu", 6, x_to_y, floats, with_parameters(read_alpha, transcendental(vector_loops().elu, elu)))
      .doc("X where it is positive, and elsewhere alpha (exp(X) - 1).")
      .attribute("alpha", 1.0F)
      .gradient([](Gradient& g) {
        const Value x = g.input(0);
        const Value power = emit("Exp", {where(x > 0, 0, x)});  // an overflow would make the second derivative NaN
        g.set(0, g.output_grad(0) * where(x > 0, 1, g.attribute<double>("alpha") * power));
      });

  unary_signature(pack.op("Selu", 6), x_to_y, floats)
      .doc("gamma Elu(X)")
      .attribute("alpha", 1.67326319F)
      .attribute("gamma", 1.05070102F)
      .expansion([](Rule& r) {
        return r.attribute<double>("gamma") * emit("Elu", {r.input(0)}, {{"alpha", r.attribute<double>("alpha")}});
      });

  unary_signature(pack.op("Celu", 12), x_to_y, floats)
      .doc("X where it is positive, and elsewhere alpha (exp(X / alpha) - 1).")
      .attribute("alpha", 1.0F)
      .expansion([](Rule& r) {
        const Value x = r.input(0);
        const auto alpha = r.attribute<double>("alpha");
        require(alpha != 0, "alpha is 0, but the input is divided by it");
        if (alpha > 0) return alpha * emit("Elu", {x / alpha});
        return where(x > 0, x, alpha * (emit("Exp", {x / alpha}) - 1));
      });
}

Op prelu_signature(const Op& op) {
  return op.doc("X where it is positive, and elsewhere slope X.")
      .type("T", floats | DType::int32 | DType::int64 | DType::uint32 | DType::uint64)
      .input("X", "T")
      .input("slope", "T", param::broadcasts)
      .output("Y", "T");
}

void prelu_shape(Infer& c) {
  like_input(c);
  const Dims dims = c.input(0).dims();
  require(!differs(broadcast(dims, c.input(1).dims()), dims), "slope has the shape ", c.input(1).dims(),
          ", which does not broadcast to ", dims);
}

// Before opset 7, a vector of slopes has one for each channel.
Values expand_channel_prelu(Rule& r) {
  const Value x = r.input(0);
  if (r.input(1).rank() != 1 || x.rank() <= 2) return emit("PRelu", r.inputs());
  Ints spatial(x.rank() - 2);
  std::iota(spatial.begin(), spatial.end(), 1);
  return emit("PRelu", {x, unsqueeze(r.input(1), spatial)});
}

void define_rectifiers(const Pack& pack) {
  unary(pack, "Relu", 6, x_to_y, floats | signed_ints,
        loops<1, float, double, int64_t, int32_t, int16_t, int8_t>([]<class T>(T x) -> T { return x < 0 ? 0 : x; }))
      .doc("max(X, 0)")
      .gradient(derivative([](Value dy, Value, Value y) { return where(y <= 0, 0, dy); }));

  const auto leaky = []<class T>(T x, Parameters p) { return x < 0 ? static_cast<T>(p.alpha) * x : x; };
  unary(pack, "LeakyRelu", 6, x_to_y, floats, with_parameters(read_alpha, loops<1, float, double>(leaky)))
      .doc("X where it is positive, and elsewhere alpha X.")
      .attribute("alpha", 0.01F)
      .gradient([](Gradient& g) {
        const Value dy = g.output_grad(0);
        g.set(0, where(g.input(0) > 0, dy, dy * g.attribute<double>("alpha")));
      });

  const auto prelu = [](auto x, auto slope) { return x > 0 ? x : slope * x; };
  const auto wrapping_prelu = [](auto x, auto slope) { return static_cast<uint64_t>(x) * (x > 0 ? 1 : slope); };
  prelu_signature(pack.op("PRelu", 6)).expansion(expand_channel_prelu);
  prelu_signature(
      elementwise(pack, "PRelu", 7, loops<2, float, double>(prelu) + loops<2, int64_t, uint64_t>(wrapping_prelu)))
      .shape(prelu_shape)
      .gradient([](Gradient& g) {
        const Value dy = g.output_grad(0);
        g.set(0, where(g.input(0) > 0, dy, dy * g.input(1)));
        g.set(1, where(g.input(0) > 0, 0, dy * g.input(0)));
      });

  unary_signature(pack.op("ThresholdedRelu", 10), x_to_y, floats)
      .doc("X where it exceeds alpha, and elsewhere 0.")
      .attribute("alpha", 1.0F)
      .expansion([](Rule& r) { return where(r.input(0) > r.attribute<double>("alpha"), r.input(0), 0); });

  unary_signature(pack.op("Shrink", 9), input_to_output, numbers)
      .doc("0 within lambd of zero, and elsewhere the input moved towards zero by bias.")
      .attribute("bias", 0.0F)
      .attribute("lambd", 0.5F)
      .expansion([](Rule& r) {
        const Value x = cast(r.input(0), working_type(r.input(0).dtype()));
        const auto bias = r.attribute<double>("bias");
        const auto limit = r.attribute<double>("lambd");
        return cast(where(x < -limit, x + bias, where(x > limit, x - bias, 0)), r.input(0).dtype());
      });
}

/// Gives the kernel both bounds.
Values complete_clip(Rule& r) {
  const Value x = r.input(0);
  const Value low = r.input(1);
  const Value high = r.input(2);
  if (low && high) return {};
  if (!low && !high) return x;
  if (integers.contains(x.dtype())) return low ? emit("Max", {x, low}) : emit("Min", {x, high});
  return emit("Clip", {x, low ? low : scalar(x.dtype(), -infinity), high ? high : scalar(x.dtype(), infinity)});
}

void clip_shape(Infer& c) {
  like_input(c);
  for (int i = 1; i < c.input_count(); ++i) {
    require(!differs(c.input(i).dims().product(), 1), i == 1 ? "min" : "max", " has the shape ", c.input(i).dims(),
            ", but one element is expected");
  }
}

void clip_gradient(Gradient& g) {
  const Value dy = g.output_grad(0);
  const Value x = g.input(0);
  const Value low = g.input(1);
  const Value high = g.input(2);
  g.set(0, where(emit("And", {x >= low, x <= high}), dy, 0));
  g.set(1, where(emit("And", {x < low, low < high}), dy, 0));
  g.set(2, where(emit("Or", {x > high, high < low}), dy, 0));
}

void define_clips(const Pack& pack) {
  const char* clip_doc = "Limits the input to the range from min to max.";
  unary_signature(pack.op("Clip", 6), input_to_output, floats)
      .doc(clip_doc)
      .attribute("min", std::numeric_limits<float>::lowest())
      .attribute("max", std::numeric_limits<float>::max())
      .expansion([](Rule& r) {
        const Value x = r.input(0);
        return emit("Clip",
                    {x, scalar(x.dtype(), r.attribute<double>("min")), scalar(x.dtype(), r.attribute<double>("max"))});
      });
  unary(pack, "Clip", 11, input_to_output, numbers, loops<3, float, double>(clip) + integer_loops<3>(clip))
      .doc(clip_doc)
      .input("min", "T", param::optional | param::setting | param::broadcasts)
      .input("max", "T", param::optional | param::setting | param::broadcasts)
      .simplify(complete_clip)
      .shape(clip_shape)
      .gradient(clip_gradient);

  const auto hard_sigmoid = []<class T>(T x, Parameters p) { return clip(T(p.alpha) * x + T(p.beta), T(0), T(1)); };
  unary(pack, "HardSigmoid", 6, x_to_y, floats,
        with_parameters(read_alpha_and_beta, loops<1, float, double>(hard_sigmoid)))
      .doc("alpha X + beta, limited to the range from 0 to 1.")
      .attribute("alpha", 0.2F)
      .attribute("beta", 0.5F)
      .gradient([](Gradient& g) {
        const Value y = g.output(0);
        g.set(0, where(emit("And", {y > 0, y < 1}), g.output_grad(0) * g.attribute<double>("alpha"), 0));
      });

  const auto hard_swish = []<class T>(T x) { return gated(x, clip((x + 3) * (T(1) / 6), T(0), T(1))); };
  unary(pack, "HardSwish", 14, x_to_y, floats, loops<1, float, double>(hard_swish))
      .doc("X times X / 6 + 1 / 2, the latter limited to the range from 0 to 1.")
      .gradient(
          derivative([](Value dy, Value x, Value) { return where(x <= -3, 0, where(x < 3, dy * (x / 3 + 0.5), dy)); }));
}

}  // namespace

TENON_OPS(pack) {
  define_smooth_activations(pack);
  define_exponential_units(pack);
  define_rectifiers(pack);
  define_clips(pack);
}

}  // namespace tenon
