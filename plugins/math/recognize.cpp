// Finds Gelu and Swish in the arithmetic that exporters write for them, however the factors are grouped.
#include <cmath>
#include <numbers>

#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

/// No spelling of these functions nests products more deeply.
constexpr int max_depth = 3;

/// Equal but for rounding to float32, which is as exact as exporters write constants.
bool is_about(double found, double wanted) { return std::abs(found - wanted) <= 2e-7 * std::abs(wanted); }

/// A value as a number times other values.
struct Monomial {
  /// Does not look inside `atom`, nor inside a value that something else needs.
  explicit Monomial(Value y, Value atom = {}) { gather(y, atom, max_depth); }

  /// Whether it is `number` times a power of x.
  bool is(double number, Value x, size_t power) const {
    return is_about(coefficient, number) && factors == Values(power, x);
  }

  double coefficient = 1;
  Values factors;

 private:
  void gather(Value y, Value atom, int depth) {
    const Node node = y != atom && depth > 0 && (depth == max_depth || y.used_once()) ? y.producer() : Node();
    const std::optional<double> right = node ? scalar_beside(node.input(1), node.input(0)) : std::nullopt;
    if (right && (node.is("Mul") || node.is("Div"))) {
      coefficient *= node.is("Mul") ? *right : 1 / *right;
      gather(node.input(0), atom, depth - 1);
    } else if (node.is("Pow") && right && (*right == 2 || *right == 3)) {
      factors.insert(factors.end(), static_cast<size_t>(*right), node.input(0));
    } else if (node.is("Mul")) {
      const std::optional<double> left = scalar_beside(node.input(0), node.input(1));
      coefficient *= left.value_or(1);
      if (!left) gather(node.input(0), atom, depth - 1);
      gather(node.input(1), atom, depth - 1);
    } else {
      factors.push_back(y);
    }
  }
};

/// The term t, if y is 1 + t.
Value added_to_one(Value y) {
  const Node sum = y.producer("Add");
  for (int side = 0; sum && side < 2; ++side) {
    if (scalar_beside(sum.input(side), sum.input(1 - side)) == 1) return sum.input(1 - side);
  }
  return {};
}

/// Whether y is sqrt(2 / pi) (x + 0.044715 x^3), or the same with x taken out of the brackets.
bool is_gelu_cubic(Value y, Value x) {
  constexpr double cubic = 0.044715;
  const Monomial outer(y, x);
  if (!is_about(outer.coefficient, std::numbers::sqrt2 * std::numbers::inv_sqrtpi)) return false;
  for (int side = 0; side < 2; ++side) {
    if (outer.factors.size() == 1) {
      const Node sum = outer.factors[0].producer("Add");
      if (sum && sum.input(side) == x && Monomial(sum.input(1 - side), x).is(cubic, x, 3)) return true;
    } else if (outer.factors.size() == 2 && outer.factors[side] == x) {
      const Value square = added_to_one(outer.factors[1 - side]);
      if (square && Monomial(square, x).is(cubic, x, 2)) return true;
    }
  }
  return false;
}

/// The activation that equals coefficient * x * gate, if there is one.
Value gated_activation(double coefficient, Value x, Value gate) {
  if (const Node sigmoid = gate.producer("Sigmoid"); sigmoid && coefficient == 1) {
    const Monomial argument(sigmoid.input(0), x);
    const bool fits = argument.factors == Values(x) && static_cast<float>(argument.coefficient) == argument.coefficient;
    return fits ? emit("Swish", {x}, {{"alpha", argument.coefficient}}) : Value();
  }
  const Node curve = added_to_one(gate).producer();
  if (coefficient != 0.5 || !curve || !curve.output(0).used_once()) return {};
  if (curve.is("Erf") && Monomial(curve.input(0), x).is(1 / std::numbers::sqrt2, x, 1)) return emit("Gelu", {x});
  if (curve.is("Tanh") && is_gelu_cubic(curve.input(0), x)) return emit("Gelu", {x}, {{"approximate", "tanh"}});
  return {};
}

// In float64, constants that were rounded to float32 would make a difference.
Values recognize_activation(Rule& r) {
  if (r.output(0).dtype() != DType::float32) return {};
  const Monomial product(r.output(0));
  for (int side = 0; product.factors.size() == 2 && side < 2; ++side) {
    const Value gate = product.factors[1 - side];
    if (!gate.used_once()) continue;
    if (const Value y = gated_activation(product.coefficient, product.factors[side], gate)) return y;
  }
  return {};
}

}  // namespace

TENON_OPS(pack) { pack.rewrite("Gelu and Swish", "Mul", Stage::recognize, recognize_activation); }

}  // namespace tenon
