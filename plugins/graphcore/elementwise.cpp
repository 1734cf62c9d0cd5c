// Elementwise ops. Those that standard ops can only approximate, or whose gradient they would spoil, have a kernel.
#include <cmath>
#include <numbers>

#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

/// Calls of the C library that are worth a thread.
constexpr int64_t grain = 1024;

Op binary(const Pack& pack, const char* name, TypeSet types, const char* doc, const char* a = "a",
          const char* b = "b") {
  return graphcore_op(pack, name, doc)
      .type("T", types)
      .input(a, "T", param::broadcasts)
      .input(b, "T", param::broadcasts)
      .output("c", "T");
}

Replacement same_as(const char* op, const Attributes& attributes = {}) {
  return [=](Rule& r) { return emit(op, r.inputs(), attributes); };
}

/// The kernel that applies `formula` to the elements at one position of inputs with equal shapes.
template <class F>
auto map_elements(F formula) {
  return [formula]<class T>(Call& call, T) {
    const T* x = call.in<T>(0);
    const T* other = call.in<T>(call.input_count() - 1);
    T* y = call.out<T>(0);
    parallel_for(call.output(0).count(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) y[i] = formula(x[i], other[i]);
    });
  };
}

/// exp(x) - 1 = tanh(x / 2) (exp(x) + 1), in which nothing cancels.
Values expand_expm1(Rule& r) {
  const Value x = widened(r.input(0));
  return cast(emit("Tanh", {x * 0.5}) * (emit("Exp", {x}) + 1), r.input(0).dtype());
}

/// log(u) / (u - 1) changes slowly, so the rounding of u = 1 + x cancels in it.
Values expand_log1p(Rule& r) {
  const Value x = widened(r.input(0));
  const Value u = 1 + x;
  const Value is_own_result = emit("Or", {equal(u, scalar(u.dtype(), 1)), equal(u, scalar(u.dtype(), HUGE_VAL))});
  return cast(where(is_own_result, x, emit("Log", {u}) * (x / (u - 1))), r.input(0).dtype());
}

/// Moves the halves that ONNX's Round took towards zero. Adding 0.5 first would also lift the float just below it.
Values expand_round(Rule& r) {
  const Value x = widened(r.input(0));
  const Value even = emit("Round", {x});
  const Value sign = emit("Sign", {x});
  return cast(where(equal((x - even) * sign, scalar(x.dtype(), 0.5)), even + sign, even), r.input(0).dtype());
}

Values expand_scaled_add(Rule& r) {
  if (r.input(0).has_rank()) expect_dims(r.input(1), "b", r.input(0).dims());
  const auto scaled = [&](int i, const char* attribute) {
    const Value x = widened(r.input(i));
    const Value scale = r.input(i + 2);
    if (!scale) return x * r.attribute<double>(attribute);
    if (scale.has_shape())
      require(scale.count() == 1, "s", i, " has the shape ", scale.dims(), ", but must be a scalar");
    return x * cast(reshape(scale, ints({})), x.dtype());
  };
  return cast(scaled(0, "scale0") + scaled(1, "scale1"), r.input(0).dtype());
}

/// A float attribute in the type of x. For integers it is truncated.
Value number_like(const Rule& r, const char* name, Value x) {
  const auto given = r.attribute<double>(name);
  if (floats.contains(x.dtype())) return scalar(x.dtype(), given);
  require(std::abs(given) < 0x1p63, name, " is ", given, ", which is no integer");
  return cast(scalar(DType::int64, given), x.dtype());
}

Values expand_increment_mod(Rule& r) {
  const Value x = widened(r.input(0));
  const Value sum = x + number_like(r, "increment", x);
  return cast(emit("Mod", {sum, number_like(r, "modulus", x)}, {{"fmod", 1}}), r.input(0).dtype());
}

/// ONNX has the divisor's sign only for integers.
Values expand_remainder(Rule& r) {
  if (integers.contains(r.input(0).dtype())) return emit("Mod", r.inputs());
  const Value b = widened(r.input(1));
  const Value rest = emit("Mod", {widened(r.input(0)), b}, {{"fmod", 1}});
  return cast(where(rest * emit("Sign", {b}) < 0, rest + b, rest), r.input(0).dtype());
}

/// Leaves the kernel operands of one shape.
Values expand_atan2(Rule& r) {
  const Value y = r.input(0);
  const Value x = r.input(1);
  const bool is_aligned = y.has_rank() && x.has_rank() && y.dims() == x.dims();
  return emit("ai.tenon.Angle", is_aligned ? r.inputs() : Values{expand(y, shape_of(x)), expand(x, shape_of(y))});
}

/// The angle in the first quadrant, mirrored by the signs.
Values expand_angle(Rule& r) {
  constexpr double pi = std::numbers::pi;
  const auto is_negative = [](Value v) { return v + 1 / v < 0; };  // -0 too
  const Value y = widened(r.input(0));
  const Value x = widened(r.input(1));
  const Value height = emit("Abs", {y});
  const Value width = emit("Abs", {x});
  // Two zeros or two infinities have no ratio.
  const Value acute = where(equal(height, width), emit("Sign", {height}) * (pi / 4), emit("Atan", {height / width}));
  const Value upper = where(is_negative(x), pi - acute, acute);
  return cast(where(is_negative(y), -upper, upper), r.input(0).dtype());
}

void angle_gradient(Gradient& g) {
  const Value y = widened(g.input(0));
  const Value x = widened(g.input(1));
  const Value squares = x * x + y * y;
  const Value scaled = where(equal(squares, scalar(x.dtype(), 0)), 0, widened(g.output_grad(0)) / squares);
  g.set(0, scaled * x);
  g.set(1, -scaled * y);
}

void define_functions(const Pack& pack) {
  graphcore_unary(pack, "Gelu", floats, "Gelu in its approximation by tanh.")
      .expansion(same_as("Gelu", {{"approximate", "tanh"}}));
  graphcore_unary(pack, "GeluErf", floats, "x times the normal distribution function of x.").expansion(same_as("Gelu"));
  graphcore_unary(pack, "Swish", floats, "x sigmoid(x)").expansion([](Rule& r) {
    const Value x = widened(r.input(0));
    return cast(x * emit("Sigmoid", {x}), r.input(0).dtype());
  });

  graphcore_unary(pack, "Expm1", floats, "exp(x) - 1, accurate near 0.")
      .shape(like_input)
      .gradient([](Gradient& g) { g.set(0, g.output_grad(0) * emit("Exp", {g.input(0)})); })
      .expansion(expand_expm1)
      .kernel<float, double>(map_elements([](auto x, auto) { return std::expm1(x); }));
  graphcore_unary(pack, "Log1p", floats, "log(1 + x), accurate near 0.")
      .shape(like_input)
      .gradient([](Gradient& g) { g.set(0, g.output_grad(0) / (1 + g.input(0))); })
      .expansion(expand_log1p)
      .kernel<float, double>(map_elements([](auto x, auto) { return std::log1p(x); }));

  binary(pack, "Atan2", floats, "The angle of the point (x, y), from -pi to pi.", "y", "x").expansion(expand_atan2);
  pack.op("ai.tenon", "Angle", 1)
      .doc("Atan2 of operands that have one shape.")
      .type("T", floats)
      .input("y", "T")
      .input("x", "T")
      .output("angle", "T")
      .shape([](Infer& c) {
        like_input(c);
        c.expect(1, "x", c.input(0).dims());
      })
      .gradient(angle_gradient)
      .expansion(expand_angle)
      .kernel<float, double>(map_elements([](auto y, auto x) { return std::atan2(y, x); }));
}

void define_arithmetic(const Pack& pack) {
  graphcore_unary(pack, "Round", floats, "Rounds to the nearest integer, and halves away from zero.")
      .expansion(expand_round);
  graphcore_unary(pack, "NearbyInt", floats, "Rounds to the nearest integer, and halves to the even one.")
      .expansion(same_as("Round"));

  graphcore_unary(pack, "Scale", numbers, "scale x").attribute("scale", 1.0F).expansion([](Rule& r) {
    const Value x = widened(r.input(0));
    return cast(x * number_like(r, "scale", x), r.input(0).dtype());
  });
  graphcore_op(pack, "ScaledAdd", "scale0 a + scale1 b, where the scalars s0 and s1 replace the attributes.")
      .type("T", floats)
      .input("a", "T")
      .input("b", "T")
      .input("s0", floats, param::optional | param::scalar_setting)
      .input("s1", floats, param::optional | param::scalar_setting)
      .output("c", "T")
      .attribute("scale0", 1.0F)
      .attribute("scale1", 1.0F)
      .expansion(expand_scaled_add);

  graphcore_unary(pack, "IncrementMod", numbers, "fmod(x + increment, modulus)")
      .required<float>("increment")
      .required<float>("modulus")
      .expansion(expand_increment_mod)
      .example("[7] in 0..9 <increment = 2.0, modulus = 3.0>");
  binary(pack, "Fmod", numbers, "The remainder of a / b, with the sign of a.").expansion(same_as("Mod", {{"fmod", 1}}));
  binary(pack, "Remainder", numbers, "The remainder of a / b, with the sign of b.").expansion(expand_remainder);
}

void define_bitwise(const Pack& pack) {
  binary(pack, "BitwiseAnd", integers, "a & b").expansion(same_as("BitwiseAnd"));
  binary(pack, "BitwiseOr", integers, "a | b").expansion(same_as("BitwiseOr"));
  binary(pack, "BitwiseXor", integers, "a ^ b").expansion(same_as("BitwiseXor"));
  binary(pack, "BitwiseXnor", integers, "~(a ^ b)").expansion([](Rule& r) {
    return emit("BitwiseNot", {emit("BitwiseXor", r.inputs())});
  });
  graphcore_unary(pack, "BitwiseNot", integers, "~x").expansion(same_as("BitwiseNot"));
}

}  // namespace

TENON_OPS(pack) {
  pack.know_opset("ai.graphcore", 1);
  define_functions(pack);
  define_arithmetic(pack);
  define_bitwise(pack);
}

}  // namespace tenon
