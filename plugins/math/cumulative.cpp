// Running sums and products.
#include <functional>

#include "plugins/math/lines.hpp"

namespace tenon {
namespace {

/// Neighbouring lines advance together, so that memory is read in runs.
constexpr int64_t lines_at_once = 256;

/// Wide is the type of the running totals: float64 for floats, and one that wraps around for integers.
template <class T, class Wide, class Combine>
Run prepare_scan(Prepare& p, Wide identity, Combine combine) {
  const Lines lines(p.input(0).shape(), p.value(1).scalar<int64_t>());
  const bool reverse = p.attribute<bool>("reverse");
  const bool exclusive = p.attribute<bool>("exclusive");
  p.may_overwrite(0, 0);
  return [=](Call& call) {
    const T* x = call.input(0).raw<T>();
    T* y = call.output(0).raw<T>();
    const auto scan = [&](int64_t line, int64_t width, Wide * totals) __attribute__((always_inline)) {
      std::fill_n(totals, width, identity);
      int64_t at = lines.start(line) + (reverse ? (lines.length - 1) * lines.stride : 0);
      for (int64_t i = 0; i < lines.length; ++i, at += reverse ? -lines.stride : lines.stride) {
        for (int64_t j = 0; j < width; ++j) {
          const Wide before = std::exchange(totals[j], combine(totals[j], Wide{x[at + j]}));
          y[at + j] = static_cast<T>(exclusive ? before : totals[j]);
        }
      }
    };
    lines.for_groups(lines_at_once, [&](int64_t line, int64_t width) {
      Wide totals[lines_at_once];
      Wide total;  // stays in a register
      width == 1 ? scan(line, 1, &total) : scan(line, width, totals);
    });
  };
}

template <class Combine>
Op define_scan(const Pack& pack, const char* name, int since, int identity, Combine combine) {
  return pack.op(name, since)
      .traits(trait::widens_ints)
      .type("T", floats | DType::int32 | DType::int64 | DType::uint32 | DType::uint64)
      .input("x", "T")
      .input("axis", DType::int32 | DType::int64)
      .output("y", "T")
      .attribute("exclusive", 0)
      .attribute("reverse", 0)
      .shape(like_input)
      .kernel(DType::float32, [=](Prepare& p) { return prepare_scan<float, double>(p, identity, combine); })
      .kernel(DType::float64, [=](Prepare& p) { return prepare_scan<double, double>(p, identity, combine); })
      .kernel(DType::int64 | DType::uint64,
              [=](Prepare& p) { return prepare_scan<uint64_t, uint64_t>(p, identity, combine); });
}

/// For each element, the sum of x over the results in which that element takes part.
Value sum_over_dependents(const Node& node, Value x) {
  return emit("CumSum", {x, node.input(1)},
              {{"exclusive", node.attribute<bool>("exclusive")}, {"reverse", !node.attribute<bool>("reverse")}});
}

// An element that is not zero can be divided out of the results. A zero needs the products without it. From the third
// on they stay zero if any one element changes, so they add nothing to a first or a second derivative.
void cumulative_product_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value dy = g.output_grad(0);
  const Value is_zero = equal(x, scalar(x.dtype(), 0));
  const Value zeros_so_far = emit("CumSum", {cast(is_zero, DType::int64), g.input(1)}, g.attributes({"exclusive"}));
  Value dx = where(is_zero, 0, sum_over_dependents(g, dy * g.output(0)) / where(is_zero, 1, x));
  for (const int nth : {1, 2}) {
    const Value is_nth_zero = emit("And", {is_zero, equal(zeros_so_far, scalar(DType::int64, nth))});
    const Value without_it = emit("CumProd", {where(is_nth_zero, 1, x), g.input(1)}, g.attributes());
    dx = where(is_nth_zero, sum_over_dependents(g, dy * without_it), dx);
  }
  g.set(0, dx);
}

}  // namespace

TENON_OPS(pack) {
  define_scan(pack, "CumSum", 11, 0, std::plus()).doc("The running sum along an axis.").gradient([](Gradient& g) {
    g.set(0, sum_over_dependents(g, g.output_grad(0)));
  });
  define_scan(pack, "CumProd", 26, 1, std::multiplies())
      .doc("The running product along an axis.")
      .gradient(cumulative_product_gradient);
}

}  // namespace tenon
