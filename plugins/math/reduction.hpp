// The one mechanism behind sums, products, minima and maxima over any set of axes.
#pragma once

#include "plugins/math/reduction_kernels.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// The element types that it has kernels for.
inline constexpr TypeSet reducible_types = DType::float32 | DType::float64 | DType::int64 | DType::uint64;

/// It has kernels for the minima and maxima of these too.
inline constexpr TypeSet narrow_extreme_types = DType::uint8 | DType::int8 | DType::int32;

/// The kernel that reduces input 0 into output 0. `kept` is the input's shape with 1 on each reduced axis.
Run prepare_reduction(Prepare& p, Reducer reducer, const Shape& kept);

}  // namespace tenon
