// What stands between the loss and the update: the checks that it and the gradients are finite, and clipping.
#include <cmath>
#include <numeric>

#include "plugins/optim/optimizer.hpp"

namespace tenon {
namespace {

void check_finite(Call& call) {
  const auto loss = call.input(0).scalar<double>();
  require(std::isfinite(loss), "the loss is ", std::isnan(loss) ? "NaN" : "infinite", ", so training cannot go on");
}

/// `total` is a sum over all the gradients, which a NaN or an infinity in any of them spoils.
void check_total(Call& call) {
  const double scale = *call.in<double>(0);
  const auto total = call.input(1).scalar<double>();
  require(std::isfinite(scale), "no batch of the step has a target, so its loss is NaN and training cannot go on");
  require(std::isfinite(total), "the loss is finite, but a gradient is not, so training cannot go on");
  *call.out<double>(0) = scale;
}

Values expand_check_gradients(Rule& r) {
  Value total;
  for (int i = 1; i < r.input_count(); ++i) {
    const Value sum = r.input(i).has_rank() && r.input(i).rank() == 0 ? r.input(i) : reduce("ReduceSum", r.input(i));
    const bool is_mixed = total && total.dtype() != sum.dtype();
    total = !total ? sum : is_mixed ? cast(total, DType::float64) + cast(sum, DType::float64) : total + sum;
  }
  return emit("ai.tenon.CheckTotal", {r.input(0), total});
}

/// Sums in double, over blocks of a fixed size, so that the threads do not change the result.
template <class T>
Run prepare_squared_norm(Prepare& p, T /*zero*/) {
  constexpr int64_t block = 8192;
  constexpr int chains = 16;  // independent sums, which the compiler vectorizes
  const int64_t count = p.input(0).count();
  const int64_t blocks = ceil_div(count, block);
  const Scratch<double> scratch = p.scratch<double>(blocks);
  return [=](Call& call) {
    const T* x = call.in<T>(0);
    double* sums = scratch(call);
    parallel_for(blocks, 2, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        double partial[chains] = {};
        const int64_t last = std::min(count, (b + 1) * block);
        int64_t i = b * block;
        for (; i + chains <= last; i += chains) {
#pragma GCC unroll 16
          for (int k = 0; k < chains; ++k) partial[k] += static_cast<double>(x[i + k]) * x[i + k];
        }
        for (; i < last; ++i) partial[0] += static_cast<double>(x[i]) * x[i];
        sums[b] = std::accumulate(partial, partial + chains, 0.0);
      }
    });
    *call.out<double>(0) = std::accumulate(sums, sums + blocks, 0.0);
  };
}

Values expand_clip_scale(Rule& r) {
  Value squares = scalar(DType::float64, 0);
  for (int i = 1; i < r.input_count(); ++i) squares = squares + emit("ai.tenon.SquaredNorm", {r.input(i)});
  const Value scale = emit("ai.tenon.CheckTotal", {r.input(0), squares});
  const Value norm = scale * emit("Sqrt", {squares});
  return scale * emit("Min", {scalar(DType::float64, 1), r.attribute<double>("limit") / (norm + 1e-6)});
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "CheckFinite", 1)
      .doc("Ends the run with an error unless the loss is finite.")
      .role("check_finite")
      .traits(trait::side_effect)
      .input("loss", floats)
      .shape([](Infer&) {})
      .kernel(floats, check_finite);

  pack.op("ai.tenon", "CheckTotal", 1)
      .doc("The scale; or an error, unless it and the total are finite.")
      .traits(trait::side_effect)
      .input("scale", DType::float64)
      .input("total", floats)
      .output("checked_scale", DType::float64)
      .shape([](Infer& c) {
        c.expect(0, "the scale", {});
        c.set(0, {});
      })
      .kernel(DType::float64, check_total)
      .example("[], []");

  pack.op("ai.tenon", "CheckGradients", 1)
      .doc("The scale; or an error, unless every gradient is finite.")
      .role("check_gradients")
      .input("scale", DType::float64)
      .input("gradients", floats, param::variadic)
      .output("checked_scale", DType::float64)
      .expansion(expand_check_gradients)
      .example("[], [3, 4], [5]");

  pack.op("ai.tenon", "SquaredNorm", 1)
      .doc("The sum of the squares of all elements.")
      .input("x", "T")
      .output("sum", DType::float64)
      .type("T", floats)
      .shape([](Infer& c) { c.set(0, {}); })
      .expansion([](Rule& r) { return reduce("ReduceSumSquare", cast(r.input(0), DType::float64)); })
      .kernel<float, double>([](Prepare& p, auto zero) { return prepare_squared_norm(p, zero); });

  pack.op("ai.tenon", "ClipScale", 1)
      .doc(
          "scale * min(1, limit / (scale * the gradients' joint L2 norm + 1e-6)); or an error, unless that norm is "
          "finite.")
      .role("clip_scale")
      .input("scale", DType::float64)
      .input("gradients", floats, param::variadic)
      .output("clipped_scale", DType::float64)
      .required<double>("limit")
      .expansion(expand_clip_scale)
      .example("[] in 0.5..1, [3, 4], [5] <limit = 0.5>");
}

}  // namespace tenon
