// Bytes in and out of the lanes of vectors.
#include <cstring>

#include "plugins/common/simd-inl.hpp"

#if defined(TENON_BYTES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_BYTES_INL
#undef TENON_BYTES_INL
#else
#define TENON_BYTES_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

inline constexpr hn::Rebind<uint8_t, hn::ScalableTag<int32_t>> byte_per_lane;

/// An unsigned byte for each lane.
HWY_INLINE IntVec load_bytes(const uint8_t* from, Whole /*part*/) {
  return hn::PromoteTo(di, hn::LoadU(byte_per_lane, from));
}

HWY_INLINE IntVec load_bytes(const uint8_t* from, Tail part) {
#if HWY_TARGET == HWY_AVX3
  return IntVec{_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(hn::FirstN(di, part.count).raw, from))};
#else
  uint8_t all[lanes] = {};
  std::memcpy(all, from, part.count);
  return load_bytes(all, Whole{});
#endif
}

/// The low byte of each lane.
HWY_INLINE void store_bytes(IntVec v, uint8_t* to, Whole /*part*/) {
#if HWY_TARGET == HWY_AVX3
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xFFFF, v.raw));
#else
  hn::StoreU(hn::TruncateTo(byte_per_lane, hn::BitCast(hn::ScalableTag<uint32_t>(), v)), byte_per_lane, to);
#endif
}

HWY_INLINE void store_bytes(IntVec v, uint8_t* to, Tail part) {
#if HWY_TARGET == HWY_AVX3
  _mm512_mask_cvtepi32_storeu_epi8(to, hn::FirstN(di, part.count).raw, v.raw);
#else
  uint8_t all[lanes];
  store_bytes(v, all, Whole{});
  std::memcpy(to, all, part.count);
#endif
}

HWY_INLINE Vec to_floats(IntVec x) { return hn::ConvertTo(df, x); }

/// The nearest integers, with ties to even, of numbers that an int32 can hold.
HWY_INLINE IntVec nearest(Vec x) {
#if HWY_TARGET == HWY_AVX3
  return IntVec{_mm512_maskz_cvtps_epi32(0xFFFF, x.raw)};
#elif HWY_TARGET == HWY_AVX2
  return IntVec{_mm256_cvtps_epi32(x.raw)};
#else
  return hn::NearestInt(x);
#endif
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
