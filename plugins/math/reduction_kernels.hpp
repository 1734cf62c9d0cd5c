// The inner loops of reductions.
#pragma once

#include <cstdint>
#include <limits>

#include "tenon/sdk/dtype.hpp"

namespace tenon {

enum class Reducer { sum, mean, product, minimum, maximum };

/// The result of reducing no elements.
template <class T>
constexpr T identity_of(Reducer reducer) {
  using Limits = std::numeric_limits<T>;
  if (reducer == Reducer::mean) return Limits::quiet_NaN();
  if (reducer == Reducer::minimum) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  if (reducer == Reducer::maximum) return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  return reducer == Reducer::product ? 1 : 0;
}

/// Gives `width` results, each from `length` > 0 elements. For a mean they are sums.
using ReductionKernel = void (*)(const void* x, int64_t length, int64_t stride, int64_t width, void* y);

struct ReductionKernels {
  ReductionKernel lines;    // y[j] combines x[j * stride + i]
  ReductionKernel columns;  // y[j] combines x[i * stride + j]
};

ReductionKernels reduction_kernels(Reducer reducer, DType dtype);

}  // namespace tenon
