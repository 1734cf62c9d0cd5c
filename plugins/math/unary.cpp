// Elementary functions of one tensor.
#include <cmath>
#include <numbers>

#include "plugins/math/elementwise.hpp"

namespace tenon {
namespace {

template <class F>
Loops float_loops(F formula) {
  return loops<1, float, double>(formula);
}

/// A function from the C library, with its derivative.
template <class F>
void library_function(const Pack& pack, const char* name, int since, const char* doc, F formula,
                      Value (*rule)(Value dy, Value x, Value y)) {
  unary(pack, name, since, input_to_output, floats, loops<1, float, double>(formula, cost::library_call))
      .doc(doc)
      .gradient(derivative(rule));
}

Value root(Value x) { return emit("Sqrt", {x}); }

constexpr auto sign = []<class T>(T x) -> T { return x > 0 ? 1 : x < 0 ? -1 : x; };

void define_signs_and_rounding(const Pack& pack) {
  const auto negate = [](auto x) { return -x; };
  unary(pack, "Neg", 6, x_to_y, floats | signed_ints, float_loops(negate) + wrapping_loops<1>(negate))
      .doc("-X")
      .gradient(derivative([](Value dy, Value, Value) { return -dy; }));

  unary(pack, "Abs", 6, x_to_y, numbers,
        float_loops([](auto x) { return std::abs(x); }) +
            integer_loops<1>([]<class T>(T x) -> T { return x > 0 ? x : 0 - static_cast<std::make_unsigned_t<T>>(x); }))
      .doc("|X|")
      .gradient(derivative([](Value dy, Value x, Value) { return dy * emit("Sign", {x}); }));

  unary(pack, "Sign", 9, input_to_output, numbers,
        loops<1, float, double>(sign) + integer_loops<1>([]<class T>(T x) -> T { return x > 0    ? 1
                                                                                        : x == 0 ? 0
                                                                                                 : -1; }))
      .doc("1, 0 or -1, as the input is positive, zero or negative.")
      .gradient(zero_gradient);

  unary(pack, "Floor", 6, x_to_y, floats, float_loops([](auto x) { return std::floor(x); }))
      .doc("Rounds down.")
      .gradient(zero_gradient);
  unary(pack, "Ceil", 6, x_to_y, floats, float_loops([](auto x) { return std::ceil(x); }))
      .doc("Rounds up.")
      .gradient(zero_gradient);
  unary(pack, "Round", 11, x_to_y, floats, float_loops([](auto x) { return std::nearbyint(x); }))
      .doc("Rounds to the nearest integer, and halves to the even one.")
      .gradient(zero_gradient);
}

void define_powers(const Pack& pack) {
  unary(pack, "Reciprocal", 6, x_to_y, floats, float_loops([](auto x) { return 1 / x; }))
      .doc("1 / X")
      .gradient(derivative([](Value dy, Value, Value y) { return -dy * y * y; }));

  unary(pack, "Sqrt", 6, x_to_y, floats, float_loops([](auto x) { return std::sqrt(x); }))
      .doc("The square root.")
      .gradient(derivative([](Value dy, Value, Value y) { return dy / (y + y); }));

  unary(pack, "Exp", 6, input_to_output, floats,
        transcendental(vector_loops().exp, [](double x) { return std::exp(x); }))
      .doc("e to the power of the input.")
      .gradient(derivative([](Value dy, Value, Value y) { return dy * y; }));

  unary(pack, "Log", 6, input_to_output, floats,
        transcendental(vector_loops().log, [](double x) { return std::log(x); }))
      .doc("The natural logarithm.")
      .gradient(derivative([](Value dy, Value x, Value) { return dy / x; }));

  library_function(
      pack, "Expm1", 29, "exp(x) - 1, accurate near 0.", [](auto x) { return std::expm1(x); },
      [](Value dy, Value x, Value) { return dy * emit("Exp", {x}); });
  library_function(
      pack, "Log1p", 29, "log(1 + x), accurate near 0.", [](auto x) { return std::log1p(x); },
      [](Value dy, Value x, Value) { return dy / (1 + x); });

  unary(pack, "Erf", 9, input_to_output, floats,
        transcendental(vector_loops().erf, [](double x) { return std::erf(x); }))
      .doc("The error function.")
      .gradient(derivative(
          [](Value dy, Value x, Value) { return dy * (2 * std::numbers::inv_sqrtpi) * emit("Exp", {-(x * x)}); }));
}

void define_trigonometry(const Pack& pack) {
  unary(pack, "Sin", 7, input_to_output, floats,
        transcendental(vector_loops().sin, [](double x) { return std::sin(x); }))
      .doc("The sine.")
      .gradient(derivative([](Value dy, Value x, Value) { return dy * emit("Cos", {x}); }));
  unary(pack, "Cos", 7, input_to_output, floats,
        transcendental(vector_loops().cos, [](double x) { return std::cos(x); }))
      .doc("The cosine.")
      .gradient(derivative([](Value dy, Value x, Value) { return -dy * emit("Sin", {x}); }));
  library_function(
      pack, "Tan", 7, "The tangent.", [](auto x) { return std::tan(x); },
      [](Value dy, Value, Value y) { return dy * (1 + y * y); });
  library_function(
      pack, "Asin", 7, "The inverse sine.", [](auto x) { return std::asin(x); },
      [](Value dy, Value x, Value) { return dy / root(1 - x * x); });
  library_function(
      pack, "Acos", 7, "The inverse cosine.", [](auto x) { return std::acos(x); },
      [](Value dy, Value x, Value) { return -dy / root(1 - x * x); });
  library_function(
      pack, "Atan", 7, "The inverse tangent.", [](auto x) { return std::atan(x); },
      [](Value dy, Value x, Value) { return dy / (1 + x * x); });
  library_function(
      pack, "Sinh", 9, "The hyperbolic sine.", [](auto x) { return std::sinh(x); },
      [](Value dy, Value x, Value) { return dy * emit("Cosh", {x}); });
  library_function(
      pack, "Cosh", 9, "The hyperbolic cosine.", [](auto x) { return std::cosh(x); },
      [](Value dy, Value x, Value) { return dy * emit("Sinh", {x}); });
  library_function(
      pack, "Asinh", 9, "The inverse hyperbolic sine.", [](auto x) { return std::asinh(x); },
      [](Value dy, Value x, Value) { return dy / root(x * x + 1); });
  library_function(
      pack, "Acosh", 9, "The inverse hyperbolic cosine.", [](auto x) { return std::acosh(x); },
      [](Value dy, Value x, Value) { return dy / root(x * x - 1); });
  library_function(
      pack, "Atanh", 9, "The inverse hyperbolic tangent.", [](auto x) { return std::atanh(x); },
      [](Value dy, Value x, Value) { return dy / (1 - x * x); });
}

}  // namespace

TENON_OPS(pack) {
  define_signs_and_rounding(pack);
  define_powers(pack);
  define_trigonometry(pack);
}

}  // namespace tenon
