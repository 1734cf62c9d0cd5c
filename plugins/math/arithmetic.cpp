// Arithmetic on two or more broadcast tensors.
#include <cmath>

#include "plugins/math/elementwise.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

template <class F>
Loops ring_loops(F formula) {
  return loops<2, float, double>(formula) + wrapping_loops<2>(formula);
}

/// Integers round towards zero.
constexpr auto divide = []<class T>(T a, T b) -> T {
  if constexpr (std::is_integral_v<T>) {
    require(b != 0, "the integer ", a, " is divided by zero");
    if (std::is_signed_v<T> && b == T(-1)) return static_cast<T>(0 - static_cast<uint64_t>(a));  // may wrap
  }
  return a / b;
};

/// There is no vector division of integers, but a float's quotient of two of 16 bits has the right whole part.
template <class T>
void divide_narrow(const void* const* inputs, void* output, int64_t count, Parameters parameters) {
  const auto* b = static_cast<const T*>(inputs[1]);
  T has_zero = 0;
  for (int64_t i = 0; i < count; ++i) has_zero |= b[i] == 0;
  if (has_zero != 0) divide(static_cast<const T*>(inputs[0])[std::find(b, b + count, 0) - b], T{0});
  const auto quotient = [](T x, T y) {
    return static_cast<T>(static_cast<int32_t>(static_cast<float>(x) / static_cast<float>(y)));
  };
  map_elements<decltype(quotient), T, T>(inputs, output, count, parameters);
}

template <class... Ts>
Loops narrow_division() {
  return {{TypedLoop{
      .types = dtype_of<Ts>, .run = vectorized<Ts, divide_narrow<Ts>>(), .arity = 2, .cost = cost::polynomial}...}};
}

/// Has the sign of a if alpha (the attribute fmod) is set, and otherwise that of b.
constexpr auto modulo = []<class T>(T a, T b, Parameters p) -> T {
  T rest = 0;
  if constexpr (std::is_integral_v<T>) {
    rest = static_cast<T>(a - static_cast<uint64_t>(divide(a, b)) * b);
  } else {
    rest = std::fmod(a, b);
    if (p.alpha == 0 && rest == 0) return std::copysign(rest, b);
  }
  return p.alpha == 0 && rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
};

/// Wraps around. A negative power rounds towards zero.
constexpr auto integer_power = [](int64_t base, int64_t exponent) -> int64_t {
  require(base != 0 || exponent >= 0, "the integer 0 is raised to the negative power ", exponent);
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  uint64_t square = base;
  for (uint64_t bits = exponent; bits != 0; bits /= 2, square *= square) {
    if (bits % 2 == 1) result *= square;
  }
  return static_cast<int64_t>(result);
};

Values unify_power_types(Rule& r) {
  const Value base = r.input(0);
  const Value exponent = r.input(1);
  const DType dtype = base.dtype();
  if (dtype == exponent.dtype()) return {};
  const std::optional<double> number = constant_number(exponent);
  const bool exact_in_any_float = number && std::abs(*number) <= 64 && std::trunc(*number * 2) == *number * 2;
  DType common = integers.contains(dtype) && integers.contains(exponent.dtype()) ? DType::int64 : DType::float64;
  if (floats.contains(dtype) && exact_in_any_float) common = dtype;
  return cast(emit("Pow", {cast(base, common), cast(exponent, common)}), dtype);
}

// The exceptions at zero keep 0 * infinity out of derivatives that exist. They change the base rather than the result,
// which keeps it out of second derivatives too.
void power_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value y = g.input(1);
  const Value zero = scalar(x.dtype(), 0);
  if (g.needs(0)) {
    const bool may_be_flat = constant_number(y).value_or(0) == 0;
    const Value base = may_be_flat ? where(emit("And", {equal(x, zero), equal(y, zero)}), 1, x) : x;
    g.set(0, g.output_grad(0) * (y * emit("Pow", {base, y - 1})));
  }
  if (g.needs(1)) {
    const Value base = where(emit("And", {equal(x, zero), y >= 0}), 1, x);
    g.set(1, g.output_grad(0) * (g.output(0) * emit("Log", {base})));
  }
}

/// Spells the commonest constant powers as cheaper ops.
Values simplify_power(Rule& r) {
  const Value x = r.input(0);
  const std::optional<double> exponent = scalar_beside(r.input(1), x);
  if (!floats.contains(x.dtype())) return {};
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1) return emit("Reciprocal", {x});
  if (exponent == 0.5) return emit("Sqrt", {x});
  if (exponent == -0.5) return 1 / emit("Sqrt", {x});
  return {};
}

Values drop_unit_factor(Rule& r) {
  if (scalar_beside(r.input(1), r.input(0)) == 1) return r.input(0);
  return r.is("Mul") && scalar_beside(r.input(0), r.input(1)) == 1 ? Values(r.input(1)) : Values();
}

Op power_signature(const Op& op) {
  return op.doc("Raises X to the power Y.")
      .type("T", floats | DType::int32 | DType::int64)
      .type("T1", numbers)
      .input("X", "T", param::broadcasts | param::scalar_setting)
      .input("Y", "T1", param::broadcasts | param::scalar_setting)
      .output("Z", "T");
}

Value fold_inputs(const Node& node, std::string_view op) {
  Value result = node.input(0);
  for (int i = 1; i < node.input_count(); ++i) result = emit(op, {result, node.input(i)});
  return result;
}

Op variadic_signature(const Op& op, const char* output, TypeSet types) {
  return op.type("T", types).input("data_0", "T", param::variadic | param::broadcasts).output(output, "T");
}

/// Min or Max. `loses` is the comparison that is true of an operand that is not the result.
template <class F>
Op extreme(const Pack& pack, const char* name, const char* output, const char* loses, F formula) {
  return variadic_signature(elementwise(pack, name, 6, loops<2, float, double>(formula) + integer_loops<2>(formula)),
                            output, numbers)
      .simplify([name](Rule& r) { return r.input_count() == 2 ? Values() : Values(fold_inputs(r, name)); })
      .gradient([loses](Gradient& g) {
        const Value shared = where(equal(g.input(0), g.input(1)), g.output_grad(0) * 0.5, g.output_grad(0));
        for (int i = 0; i < 2; ++i) g.set(i, where(emit(loses, {g.input(i), g.input(1 - i)}), 0, shared));
      });
}

}  // namespace

TENON_OPS(pack) {
  binary(pack, "Add", 7, "A + B", {numbers}, ring_loops([](auto a, auto b) { return a + b; }))
      .role("add")
      .gradient([](Gradient& g) {
        g.set(0, g.output_grad(0));
        g.set(1, g.output_grad(0));
      });

  binary(pack, "Sub", 7, "A - B", {numbers}, ring_loops([](auto a, auto b) { return a - b; }))
      .gradient([](Gradient& g) {
        g.set(0, g.output_grad(0));
        g.set(1, -g.output_grad(0));
      });

  const BinarySignature scaling{.types = numbers, .flags = param::scalar_setting};
  binary(pack, "Mul", 7, "A * B", scaling, ring_loops([](auto a, auto b) { return a * b; }))
      .role("multiply")
      .gradient([](Gradient& g) {
        g.set(0, g.output_grad(0) * g.input(1));
        g.set(1, g.output_grad(0) * g.input(0));
      });

  binary(pack, "Div", 7, "A / B; integers round towards zero.", scaling,
         loops<2, float, double, int64_t, uint64_t, int32_t>(divide) +
             narrow_division<int16_t, uint16_t, int8_t, uint8_t>())
      .role("divide")
      .gradient([](Gradient& g) {
        const Value scaled = g.output_grad(0) / g.input(1);
        g.set(0, scaled);
        g.set(1, -scaled * g.output(0));
      });

  binary(pack, "Mod", 10, "The remainder of A / B, with the sign of B, or with `fmod` that of A.", {numbers},
         with_parameters([](const AttributeReader& node) { return Parameters{node.attribute<bool>("fmod") ? 1.0 : 0}; },
                         loops<2, float, double, int64_t, uint64_t>(modulo, cost::library_call)))
      .attribute("fmod", 0)
      .gradient([](Gradient& g) {
        g.set(0, g.output_grad(0));
        g.set(1, g.output_grad(0) * emit("Round", {(g.output(0) - g.input(0)) / g.input(1)}));
      });

  const Loops power = loops<2, float, double>([](auto x, auto y) { return std::pow(x, y); }, cost::library_call) +
                      loops<2, int64_t>(integer_power, cost::library_call);
  legacy_broadcast(power_signature(pack.op("Pow", 1)));
  power_signature(elementwise(pack, "Pow", 7, power))
      .simplify(unify_power_types)
      .gradient(power_gradient)
      .example("[2, 19], []{3}");
  for (const char* op : {"Mul", "Div"}) pack.rewrite("factor of one", op, Stage::simplify, drop_unit_factor);
  pack.rewrite("small powers", "Pow", Stage::simplify, simplify_power);

  variadic_signature(pack.op("Sum", 6), "sum", floats).doc("The sum of the inputs.").expansion([](Rule& r) {
    return fold_inputs(r, "Add");
  });
  variadic_signature(pack.op("Mean", 6), "mean", floats).doc("The mean of the inputs.").expansion([](Rule& r) {
    return fold_inputs(r, "Add") / r.input_count();
  });
  extreme(pack, "Min", "min", "Greater", [](auto a, auto b) {
    return b < a || std::isnan(b) ? b : a;
  }).doc("The least of the inputs, or NaN if one is. Ties share the gradient.");
  extreme(pack, "Max", "max", "Less", [](auto a, auto b) {
    return b > a || std::isnan(b) ? b : a;
  }).doc("The greatest of the inputs, or NaN if one is. Ties share the gradient.");
}

}  // namespace tenon
