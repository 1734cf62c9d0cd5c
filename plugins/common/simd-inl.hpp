// Highway, compiled once per target, with float vectors and loops over them. A file of vector kernels looks like this:
//
//   #define HWY_TARGET_INCLUDE "plugins/acme/twice.cpp"
//   #include "plugins/common/simd-inl.hpp"  // or any header that includes it
//
//   HWY_BEFORE_NAMESPACE();
//   namespace tenon::HWY_NAMESPACE {
//   void twice(const float* x, float* y, int64_t count) {
//     for_vectors(count, [&](int64_t i, auto part) HWY_ATTR { part.store(part.load(x + i) * splat(2), y + i); });
//   }
//   }
//   HWY_AFTER_NAMESPACE();
//
//   #if HWY_ONCE
//   ... TENON_DISPATCH(twice)(x, y, count) ...
//   #endif
//
// The baseline target is NEON on 64-bit Arm, and elsewhere may have a single lane. Write comparisons as operators and
// the rest as hn::Op or with operators.

// This include compiles the whole source file for the other targets.
#include <hwy/foreach_target.h>
// It must precede this one.
#include <hwy/highway.h>

#include <cstdint>

#include "plugins/common/simd.hpp"

#ifndef TENON_DISPATCH
#if HWY_TARGETS & HWY_AVX3
#define TENON_IF_AVX512(name) tenon::simd_target() == tenon::SimdTarget::avx512 ? &N_AVX3::name:
#else
#define TENON_IF_AVX512(name)
#endif
#if HWY_TARGETS & HWY_AVX2
#define TENON_IF_AVX2(name) tenon::simd_target() == tenon::SimdTarget::avx2 ? &N_AVX2::name:
#else
#define TENON_IF_AVX2(name)
#endif
/// The address of the chosen target's version of a function or a constant in tenon::HWY_NAMESPACE.
#define TENON_DISPATCH(name) (TENON_IF_AVX512(name) TENON_IF_AVX2(name) & HWY_STATIC_DISPATCH(name))
/// Whether the target being compiled is NEON, for which Highway's releases have different names.
#define TENON_NEON (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)
#endif

#if defined(TENON_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_SIMD_INL
#undef TENON_SIMD_INL
#else
#define TENON_SIMD_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> df;
inline constexpr hn::ScalableTag<int32_t> di;
using Vec = hn::Vec<hn::ScalableTag<float>>;
using IntVec = hn::Vec<hn::ScalableTag<int32_t>>;
inline constexpr int64_t lanes = hn::MaxLanes(df);

HWY_INLINE Vec splat(float x) { return hn::Set(df, x); }
HWY_INLINE Vec zeros() { return hn::Zero(df); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(df, from); }
HWY_INLINE void store(Vec v, float* to) { hn::StoreU(v, df, to); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(df, v)); }
/// Unspecified if a lane is NaN.
HWY_INLINE float max_of(Vec v) { return hn::GetLane(hn::MaxOfLanes(df, v)); }

/// Bounds that keep a NaN in x. On x86, max and min return their second operand if either is NaN.
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_INLINE Vec at_least(Vec x, Vec low) { return hn::Max(low, x); }
HWY_INLINE Vec at_most(Vec x, Vec high) { return hn::Min(high, x); }
#elif TENON_NEON
HWY_INLINE Vec at_least(Vec x, Vec low) { return Vec(vmaxq_f32(x.raw, low.raw)); }
HWY_INLINE Vec at_most(Vec x, Vec high) { return Vec(vminq_f32(x.raw, high.raw)); }
#else
HWY_INLINE Vec at_least(Vec x, Vec low) { return hn::IfThenElse(x < low, low, x); }
HWY_INLINE Vec at_most(Vec x, Vec high) { return hn::IfThenElse(x > high, high, x); }
#endif

/// Memory access for a whole vector.
struct Whole {
  HWY_INLINE Vec load(const float* from) const { return hn::LoadU(df, from); }
  HWY_INLINE void store(Vec v, float* to) const { hn::StoreU(v, df, to); }
  HWY_INLINE Vec pad(Vec v, float /*fill*/) const { return v; }
};

/// Memory access for the first `count` lanes, at least one. It touches nothing beyond them.
struct Tail {
  /// The other lanes are 0.
  HWY_INLINE Vec load(const float* from) const {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    return hn::MaskedLoad(hn::FirstN(df, count), df, from);
#else
    // Without the instruction, Highway's masked load reads the whole vector.
    HWY_ALIGN float all[lanes];
    for (int64_t i = 0; i < lanes; ++i) all[i] = i < count ? from[i] : 0;
    return hn::Load(df, all);
#endif
  }
  HWY_INLINE void store(Vec v, float* to) const {
#if HWY_TARGET == HWY_AVX3
    hn::BlendedStore(v, hn::FirstN(df, count), df, to);
#else
    // AVX2's masked store is microcoded on AMD, and slower than this.
    HWY_ALIGN float all[lanes];
    hn::Store(v, df, all);
    int64_t done = 0;
#pragma GCC unroll 4
    for (int64_t run = lanes; run > 0; run /= 2) {
      if ((count & run) == 0) continue;
      __builtin_memcpy(to + done, all + done % lanes, run * sizeof(float));
      done += run;
    }
#endif
  }
  /// Sets the other lanes to `fill`, such as the identity of a reduction.
  HWY_INLINE Vec pad(Vec v, float fill) const { return hn::IfThenElse(hn::FirstN(df, count), v, splat(fill)); }

  int64_t count;
};

/// Calls body(i, part) for i = 0, lanes, 2 lanes ... below count, where part is a Whole, or at the end a Tail.
template <class F>
HWY_INLINE void for_vectors(int64_t count, const F& body) {
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) body(i, Whole{});
  if constexpr (lanes > 1) {
    if (i < count) body(i, Tail{count - i});
  }
}

/// y[i] = f(x[i]...) on vectors. y may be one of the inputs.
template <class F, class... Inputs>
HWY_INLINE void map_vectors(int64_t count, float* y, const F& f, const Inputs*... x) {
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR { part.store(f(part.load(x + i)...), y + i); });
}

/// Transposes a square of lanes x lanes floats, held as its rows.
HWY_INLINE void transpose_square([[maybe_unused]] Vec (&rows)[lanes]) {
#if HWY_TARGET == HWY_AVX2
  const hn::Repartition<double, decltype(df)> pairs;
  Vec quads[lanes];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Vec* from = rows + i / 2 * 4;
    const auto first =
        hn::BitCast(pairs, i % 2 == 0 ? InterleaveLower(from[0], from[1]) : InterleaveUpper(df, from[0], from[1]));
    const auto second =
        hn::BitCast(pairs, i % 2 == 0 ? InterleaveLower(from[2], from[3]) : InterleaveUpper(df, from[2], from[3]));
    quads[2 * i] = hn::BitCast(df, InterleaveLower(first, second));
    quads[2 * i + 1] = hn::BitCast(df, InterleaveUpper(pairs, first, second));
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    rows[i] = hn::ConcatLowerLower(df, quads[i + 4], quads[i]);
    rows[i + 4] = hn::ConcatUpperUpper(df, quads[i + 4], quads[i]);
  }
#elif HWY_TARGET != HWY_SCALAR
  // Each round rotates the bits of an element's position by one.
#pragma GCC unroll 4
  for (int64_t round = 1; round < lanes; round *= 2) {
    Vec dealt[lanes];
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      dealt[i] = hn::ConcatEven(df, rows[2 * i + 1], rows[2 * i]);
      dealt[i + lanes / 2] = hn::ConcatOdd(df, rows[2 * i + 1], rows[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) rows[i] = dealt[i];
  }
#endif
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
