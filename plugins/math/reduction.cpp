// A reduction is a series of passes, each along the middle axis of an array [outer, length, inner]. A pass cuts a
// long axis into chunks and leaves one result per chunk for the next. That keeps sums accurate, and gives threads
// work in a way that does not depend on their number.
#include "plugins/math/reduction.hpp"

#include <algorithm>

namespace tenon {
namespace {

/// The partial results among which a vector kernel shares out a line, at least.
constexpr int64_t line_lanes = 32;
/// The most terms that are added one after another.
constexpr int64_t max_terms = 128;
/// The columns whose results stay in L1 while the rows pass.
constexpr int64_t max_columns = 1024;
/// The elements that pay for a thread.
constexpr int64_t min_thread_terms = 32768;

/// From [outer, length, inner] to [outer, chunks(), inner].
struct Pass {
  int64_t chunk() const { return inner == 1 ? max_terms * line_lanes : max_terms; }
  int64_t chunks() const { return ceil_div(length, chunk()); }

  void run(const std::byte* x, std::byte* y) const {
    if (inner == 1 && chunks() == 1) {
      return parallel_for(outer, ceil_div(min_thread_terms, length), [&](int64_t begin, int64_t end) {
        kernel(x + begin * length * element_size, length, length, end - begin, y + begin * element_size);
      });
    }
    const int64_t strips = ceil_div(inner, max_columns);
    const int64_t chunk_count = chunks();
    const int64_t grain = ceil_div(min_thread_terms, std::min(length, chunk()) * std::min(inner, max_columns));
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
  ReductionKernel kernel;
  Scratch<std::byte> result;  // unless it is the last pass
};

/// Takes runs of neighbouring reduced axes, from the innermost on.
std::vector<Pass> plan_passes(Prepare& p, Reducer reducer, const Shape& kept) {
  const Shape shape = p.input(0).shape();
  const DType dtype = p.input(0).dtype();
  const ReductionKernels kernels = reduction_kernels(reducer, dtype);
  std::vector<Pass> passes;
  for (int end = shape.size(); end > 0;) {
    int begin = end;
    while (begin > 0 && kept[begin - 1] == 1) --begin;
    const int64_t inner = kept.product(end);
    for (int64_t length = shape.product(begin, end); length > 1; length = passes.back().chunks()) {
      passes.push_back(
          {shape.product(0, begin), length, inner, size_of(dtype), inner == 1 ? kernels.lines : kernels.columns});
    }
    end = begin - 1;
  }
  for (size_t i = 0; i + 1 < passes.size(); ++i) {
    Pass& pass = passes[i];
    pass.result = p.scratch<std::byte>(pass.outer * pass.chunks() * pass.inner * pass.element_size);
  }
  return passes;
}

void fill_identity(Reducer reducer, TensorView y) {
  dispatch<float, double, int64_t, uint64_t, uint8_t, int8_t, int32_t>(
      y.dtype(), [&]<class T>(T) { std::fill_n(y.data<T>(), y.count(), identity_of<T>(reducer)); });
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
