// Det, and the matrix of cofactors that is its gradient. Both work in float64.
#include <algorithm>
#include <cmath>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/thread_work.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// Gaussian elimination with row pivoting on an n x width matrix, which returns the determinant of its first n columns.
/// Unless that is 0, any further columns end up multiplied by the inverse of those.
double eliminate(double* matrix, int64_t n, int64_t width) {
  const auto row = [&](int64_t i) { return matrix + i * width; };
  double determinant = 1;
  for (int64_t step = 0; step < n; ++step) {
    int64_t best = step;
    for (int64_t i = step + 1; i < n; ++i) {
      if (std::abs(row(i)[step]) > std::abs(row(best)[step]) || std::isnan(row(i)[step])) best = i;
    }
    const double pivot = row(best)[step];
    if (pivot == 0) return 0;
    if (best != step) std::swap_ranges(row(step), row(step + 1), row(best));
    determinant *= best != step ? -pivot : pivot;
    for (int64_t j = step; j < width; ++j) row(step)[j] /= pivot;
    for (int64_t i = width > n ? 0 : step; i < n; ++i) {
      if (i == step) continue;
      const double factor = row(i)[step];
      for (int64_t j = step; j < width; ++j) row(i)[j] -= factor * row(step)[j];
    }
  }
  return determinant;
}

void determinant(const double* x, int64_t n, double* work, double* y) {
  std::copy_n(x, n * n, work);
  *y = eliminate(work, n, n);
}

void cofactors(const double* x, int64_t n, double* work, double* y) {
  for (int64_t i = 0; i < n; ++i) {
    std::fill_n(std::copy_n(x + i * n, n, work + 2 * i * n), n, 0);
    work[2 * i * n + n + i] = 1;
  }
  const double whole = eliminate(work, n, 2 * n);
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      if (whole != 0) {
        y[i * n + j] = whole * work[2 * j * n + n + i];
        continue;
      }
      // Without an inverse, each is the determinant with row i replaced by unit vector j.
      std::copy_n(x, n * n, work);
      std::fill_n(work + i * n, n, 0);
      work[i * n + j] = 1;
      y[i * n + j] = eliminate(work, n, n);
    }
  }
}

/// Applies f(x, n, work, y) to each matrix, with 2 n^2 elements to work in.
Run prepare_each_matrix(Prepare& p, void (*f)(const double*, int64_t, double*, double*)) {
  const int64_t n = p.input(0).size(-1);
  const int64_t count = p.input(0).shape().product(0, p.input(0).rank() - 2);
  const int64_t results = count == 0 ? 0 : p.output(0).count() / count;
  const int64_t per_thread = 3 * n * n + results;
  const auto scratch = p.scratch<double>(per_thread * thread_count());
  return [=](Call& call) {
    const DType dtype = call.input(0).dtype();
    parallel_for(count, ceil_div(min_thread_elements, n * n * n + 64), [&](int64_t begin, int64_t end, int thread) {
      double* x = scratch(call) + thread * per_thread;
      double* y = x + 3 * n * n;
      for (int64_t i = begin; i < end; ++i) {
        load_as(dtype, call.input(0).raw() + i * n * n * size_of(dtype), n * n, x);
        f(x, n, x + n * n, y);
        store_as(dtype, y, results, call.output(0).raw() + i * results * size_of(dtype));
      }
    });
  };
}

// The cofactors times dY sum to the determinants of X with each row in turn replaced by that of dY. Differentiating
// those holds for a singular X too.
void cofactors_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value rows = iota(axis_size(x, -1));
  const Value is_replaced = equal(along_axis(rows, 2), along_axis(rows, 1));
  const Value variants = where(is_replaced, unsqueeze(g.output_grad(0), {-3}), unsqueeze(x, {-3}));
  g.set(0, reduce("ReduceSum", where(is_replaced, 0, emit("ai.tenon.Cofactors", {variants})), {-3}));
}

Dims square_matrices(TypeView x) {
  const Dims dims = x.dims();
  require(dims.size() >= 2 && !differs(dims[-1], dims[-2]), "X has the shape ", dims,
          ", but square matrices are expected");
  return dims;
}

}  // namespace

TENON_OPS(pack) {
  pack.op("Det", 11)
      .doc("The determinant of each matrix in a stack.")
      .type("T", floats)
      .input("X", "T")
      .output("Y", "T")
      .shape([](Infer& c) { c.set(0, square_matrices(c.input(0)).slice(0, c.input(0).rank() - 2)); })
      .gradient([](Gradient& g) {
        g.set(0, unsqueeze(g.output_grad(0), {-2, -1}) * emit("ai.tenon.Cofactors", {g.input(0)}));
      })
      .kernel(floats, [](Prepare& p) { return prepare_each_matrix(p, determinant); });

  pack.op("ai.tenon", "Cofactors", 1)
      .doc("The derivative of each matrix's determinant, also where the matrix is singular.")
      .type("T", floats)
      .input("X", "T")
      .output("Y", "T")
      .shape([](Infer& c) { c.set(0, square_matrices(c.input(0))); })
      .gradient(cofactors_gradient)
      .kernel(floats, [](Prepare& p) { return prepare_each_matrix(p, cofactors); });
}

}  // namespace tenon
