// The running log-sum-exp, and the decayed sum that is its gradient.
#include <cmath>

#include "plugins/math/lines.hpp"

namespace tenon {
namespace {

/// The cycles of an exponential and a logarithm.
constexpr int64_t exp_log_cycles = 64;

double log_add_exp(double a, double b) {
  if (a == b) return a + std::log(2.0);  // also two equal infinities
  return a > b ? a + std::log1p(std::exp(b - a)) : b + std::log1p(std::exp(a - b));
}

/// Calls f(start, step, length) for each line along the node's axis.
template <class F>
void for_each_line(const Call& call, const F& f) {
  const Lines lines(call.input(0).shape(), call.attribute<int64_t>("axis"));
  parallel_for(lines.count(), lines.grain(exp_log_cycles), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) f(lines.start(line), lines.stride, lines.length);
  });
}

template <class T>
void run_log_cum_sum_exp(Call& call) {
  for_each_line(call, [x = call.in<T>(0), y = call.out<T>(0)](int64_t at, int64_t step, int64_t length) {
    double total = -HUGE_VAL;
    for (int64_t i = 0; i < length; ++i, at += step) {
      total = log_add_exp(total, x[at]);
      y[at] = static_cast<T>(total);
    }
  });
}

/// y[j] is the sum of x[k] exp(level[k] - level[j]) over k <= j; with `reverse`, y[k] is the sum of
/// x[j] exp(level[k] - level[j]) over j >= k. Each is the other's transpose.
void run_decayed_sum(Call& call) {
  const bool reverse = call.attribute<bool>("reverse");
  const auto* x = call.in<double>(0);
  const auto* level = call.in<double>(1);
  auto* y = call.out<double>(0);
  for_each_line(call, [=](int64_t start, int64_t step, int64_t length) {
    double total = 0;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t at = start + (reverse ? length - 1 - i : i) * step;
      const int64_t lower = reverse ? at : at - step;
      if (i > 0 && level[lower] != level[lower + step]) total *= std::exp(level[lower] - level[lower + step]);
      total += x[at];
      y[at] = total;
    }
  });
}

Value decayed_sum(const Node& node, Value x, Value level, bool reverse) {
  return emit("ai.tenon.DecayedSum", {x, level}, {{"axis", node.attribute<int64_t>("axis")}, {"reverse", reverse}});
}

// dx[k] is the sum of dy[j] exp(x[k] - y[j]) over j >= k. The difference needs a y that has not been rounded.
void log_cum_sum_exp_gradient(Gradient& g) {
  const Value x = cast(g.input(0), DType::float64);
  const Value y = emit("LogCumSumExp", {x}, g.attributes());
  const Value share = emit("Exp", {where(x > -HUGE_VAL, x - y, x)});
  g.set(0, share * decayed_sum(g, cast(g.output_grad(0), DType::float64), y, true));
}

void decayed_sum_gradient(Gradient& g) {
  const bool reverse = g.attribute<bool>("reverse");
  const Value dx = decayed_sum(g, g.output_grad(0), g.input(1), !reverse);
  const Value difference = g.input(0) * dx - g.output_grad(0) * g.output(0);
  g.set(0, dx);
  g.set(1, reverse ? -difference : difference);
}

void infer_along_axis(Infer& c) {
  like_input(c);
  normalize_axis(c.attribute<int64_t>("axis"), c.input(0).rank());
  c.expect(1, "level", c.input(0).dims());
}

}  // namespace

TENON_OPS(pack) {
  pack.op("LogCumSumExp", 29)
      .doc("The logarithm of the running sum of exp(X) along an axis.")
      .type("T", floats)
      .input("X", "T")
      .output("Y", "T")
      .attribute("axis", 0)
      .shape(infer_along_axis)
      .gradient(log_cum_sum_exp_gradient)
      .kernel(DType::float32, run_log_cum_sum_exp<float>)
      .kernel(DType::float64, run_log_cum_sum_exp<double>);

  pack.op("ai.tenon", "DecayedSum", 1)
      .doc("A running sum in which each term is weighted by exp(the earlier position's level - the later one's).")
      .type("T", DType::float64)
      .input("X", "T")
      .input("level", "T")
      .output("Y", "T")
      .attribute("axis", 0)
      .attribute("reverse", 0)
      .shape(infer_along_axis)
      .gradient(decayed_sum_gradient)
      .kernel(DType::float64, run_decayed_sum);
}

}  // namespace tenon
