// Loops so plain that the compiler vectorizes them, and one definition serves every element type.
#pragma once

#include <type_traits>

#include "plugins/common/simd.hpp"

namespace tenon {

#ifdef __x86_64__
template <auto Function, class... Arguments>
[[gnu::target("avx2,fma"), gnu::flatten]] void call_with_avx2(Arguments... arguments) {
  Function(arguments...);
}
#endif

/// Function, compiled for this processor's vectors if T has up to 32 bits. Such loops wait for memory, so AVX2
/// is wide enough.
template <class T, auto Function>
decltype(Function) vectorized() {
#ifdef __x86_64__
  if constexpr (sizeof(T) <= sizeof(float)) {
    if (simd_target() >= SimdTarget::avx2) return call_with_avx2<Function>;
  }
#endif
  return Function;
}

}  // namespace tenon
