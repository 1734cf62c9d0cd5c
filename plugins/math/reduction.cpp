// A reduction is a series of passes, each along the middle axis of an array [outer, length, inner]. A pass cuts a
// long axis into chunks and leaves one result per chunk for the next. That keeps sums accurate, and gives threads
// work in a way that does not depend on their number.
#include "plugins/math/reduction.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "plugins/math/autovectorize.hpp"

namespace tenon {
namespace {

/// A line is reduced into this many partial results at once: four AVX2 vectors, which hides the latency of adding.
constexpr int64_t line_lanes = 32;
/// The most terms that are added one after another.
constexpr int64_t max_terms = 128;
/// The columns whose results stay in L1 while the rows pass.
constexpr int64_t max_columns = 1024;
/// The elements that pay for a thread.
constexpr int64_t min_thread_work = 32768;

/// Integers wrap around.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

template <Reducer R, class T>
T combine(T a, T b) {
  if constexpr (R == Reducer::sum) return static_cast<T>(static_cast<Wrapping<T>>(a) + b);
  if constexpr (R == Reducer::product) return static_cast<T>(static_cast<Wrapping<T>>(a) * b);
  if constexpr (R == Reducer::minimum) return (b < a) | (b != b) ? b : a;
  if constexpr (R == Reducer::maximum) return (b > a) | (b != b) ? b : a;
}

template <Reducer R, class T>
void combine_row(const T* __restrict x, int64_t count, T* __restrict y) {
  for (int64_t j = 0; j < count; ++j) y[j] = combine<R>(y[j], x[j]);
}

/// y[j] combines x[i * stride + j] over `length` rows, for j below `width`.
template <Reducer R, class T>
void reduce_rows(const void* input, int64_t length, int64_t stride, int64_t width, void* output) {
  const T* x = static_cast<const T*>(input);
  T* y = static_cast<T*>(output);
  std::copy_n(x, width, y);
  for (int64_t i = 1; i < length; ++i) combine_row<R>(x + i * stride, width, y);
}

/// y[j] combines the `length` elements from x[j * stride] on, for j below `width`.
template <Reducer R, class T>
void reduce_lines(const void* input, int64_t length, int64_t stride, int64_t width, void* output) {
  for (int64_t j = 0; j < width; ++j) {
    const T* x = static_cast<const T*>(input) + j * stride;
    T result = x[0];
    int64_t done = 1;
    if (std::is_same_v<T, float> && length >= line_lanes) {
      T lanes[line_lanes];
      std::copy_n(x, line_lanes, lanes);
      for (done = line_lanes; done + line_lanes <= length; done += line_lanes) {
#pragma GCC unroll 4
        for (int64_t l = 0; l < line_lanes; ++l) lanes[l] = combine<R>(lanes[l], x[done + l]);
      }
      combine_row<R>(lanes + line_lanes / 2, line_lanes / 2, lanes);
      combine_row<R>(lanes + line_lanes / 4, line_lanes / 4, lanes);
      for (; done + line_lanes / 4 <= length; done += line_lanes / 4) combine_row<R>(x + done, line_lanes / 4, lanes);
      combine_row<R>(lanes + line_lanes / 8, line_lanes / 8, lanes);
      result = combine<R>(combine<R>(lanes[0], lanes[1]), combine<R>(lanes[2], lanes[3]));
    }
    for (; done < length; ++done) result = combine<R>(result, x[done]);
    static_cast<T*>(output)[j] = result;
  }
}

using Kernel = void (*)(const void* input, int64_t length, int64_t stride, int64_t width, void* output);

template <Reducer R, class T>
Kernel kernel_for(bool lines) {
  return lines ? vectorized<T, reduce_lines<R, T>>() : vectorized<T, reduce_rows<R, T>>();
}

Kernel choose_kernel(Reducer reducer, DType dtype, bool lines) {
  Kernel kernel = nullptr;
  dispatch<float, double, int64_t, uint64_t>(dtype, [&]<class T>(T) {
    switch (reducer) {
      case Reducer::sum:
      case Reducer::mean: kernel = kernel_for<Reducer::sum, Wrapping<T>>(lines); break;
      case Reducer::product: kernel = kernel_for<Reducer::product, Wrapping<T>>(lines); break;
      case Reducer::minimum: kernel = kernel_for<Reducer::minimum, T>(lines); break;
      case Reducer::maximum: kernel = kernel_for<Reducer::maximum, T>(lines); break;
    }
  });
  return kernel;
}

/// From [outer, length, inner] to [outer, chunks(), inner].
struct Pass {
  int64_t chunk() const { return inner == 1 ? max_terms * line_lanes : max_terms; }
  int64_t chunks() const { return ceil_div(length, chunk()); }

  void run(const std::byte* x, std::byte* y) const {
    if (inner == 1 && chunks() == 1) {
      return parallel_for(outer, ceil_div(min_thread_work, length), [&](int64_t begin, int64_t end) {
        kernel(x + begin * length * element_size, length, length, end - begin, y + begin * element_size);
      });
    }
    const int64_t strips = ceil_div(inner, max_columns);
    const int64_t chunk_count = chunks();
    const int64_t grain = ceil_div(min_thread_work, std::min(length, chunk()) * std::min(inner, max_columns));
    parallel_for(outer * chunk_count * strips, grain, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t row = item / strips;
        const int64_t column = item % strips * max_columns;
        const int64_t first = row % chunk_count * chunk();
        const int64_t from = (row / chunk_count * length + first) * inner + column;
        kernel(x + from * element_size, std::min(chunk(), length - first), inner, std::min(max_columns, inner - column),
               y + (row * inner + column) * element_size);
      }
    });
  }

  int64_t outer;
  int64_t length;
  int64_t inner;
  int64_t element_size;
  Kernel kernel;
  Scratch<std::byte> result;  // unless it is the last pass
};

/// Takes runs of neighbouring reduced axes, from the innermost on.
std::vector<Pass> plan_passes(Prepare& p, Reducer reducer, const Shape& kept) {
  const Shape shape = p.input(0).shape();
  const DType dtype = p.input(0).dtype();
  std::vector<Pass> passes;
  for (int end = shape.size(); end > 0;) {
    int begin = end;
    while (begin > 0 && kept[begin - 1] == 1) --begin;
    const int64_t inner = kept.product(end);
    for (int64_t length = shape.product(begin, end); length > 1; length = passes.back().chunks()) {
      passes.push_back(
          {shape.product(0, begin), length, inner, size_of(dtype), choose_kernel(reducer, dtype, inner == 1)});
    }
    end = begin - 1;
  }
  for (size_t i = 0; i + 1 < passes.size(); ++i) {
    Pass& pass = passes[i];
    pass.result = p.scratch<std::byte>(pass.outer * pass.chunks() * pass.inner * pass.element_size);
  }
  return passes;
}

/// The result of reducing no elements.
void fill_identity(Reducer reducer, TensorView y) {
  dispatch<float, double, int64_t, uint64_t>(y.dtype(), [&]<class T>(T) {
    using Limits = std::numeric_limits<T>;
    T identity = reducer == Reducer::product ? 1 : 0;
    if (reducer == Reducer::mean) identity = Limits::quiet_NaN();
    if (reducer == Reducer::minimum) identity = Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (reducer == Reducer::maximum) identity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    std::fill_n(y.data<T>(), y.count(), identity);
  });
}

void divide_all(TensorView y, int64_t divisor) {
  dispatch<float, double, int64_t, uint64_t>(y.dtype(), [&]<class T>(T) {
    std::for_each_n(y.data<T>(), y.count(), [by = static_cast<T>(divisor)](T& sum) { sum /= by; });
  });
}

}  // namespace

Run prepare_reduction(Prepare& p, Reducer reducer, const Shape& kept) {
  const int64_t count = p.input(0).count();
  if (count == kept.product()) return view_input(p);
  if (count == 0) return [reducer](Call& call) { fill_identity(reducer, call.output(0)); };
  return [passes = plan_passes(p, reducer, kept), reducer, terms = count / kept.product()](Call& call) {
    const std::byte* from = call.input(0).raw();
    for (const Pass& pass : passes) {
      std::byte* to = &pass == &passes.back() ? call.output(0).raw() : pass.result(call);
      pass.run(from, to);
      from = to;
    }
    if (reducer == Reducer::mean) divide_all(call.output(0), terms);
  };
}

}  // namespace tenon
