// Which vector instructions the kernels use. See simd-inl.hpp for writing one.
#pragma once

namespace tenon {

enum class SimdTarget { baseline, avx2, avx512 };

/// The best that this processor has, capped by the environment variable TENON_SIMD (avx512, avx2 or baseline).
SimdTarget simd_target();

}  // namespace tenon
