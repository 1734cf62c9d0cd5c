// Bytes in the lanes of vectors: moving them in and out, and summing their products. Highway 1.0 has no such sum.
#include <array>
#include <cstring>
#include <utility>

#include "plugins/common/product-inl.hpp"
#include "plugins/quantized/integers/bytes.hpp"
#include "plugins/quantized/machine.hpp"

#if defined(TENON_BYTES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_BYTES_INL
#undef TENON_BYTES_INL
#else
#define TENON_BYTES_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

inline constexpr bool on_x86 = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;
inline constexpr hn::Rebind<uint8_t, hn::ScalableTag<int32_t>> byte_per_lane;

HWY_INLINE IntVec splat_int(int32_t x) { return hn::Set(di, x); }

/// Four bytes, at any address, in every lane.
HWY_INLINE IntVec splat_word(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return splat_int(word);
}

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

/// Turns numbers, already divided by the scale, into codes. NaN becomes the least.
struct CodeRange {
  HWY_INLINE explicit CodeRange(const Quantization& q)
      : low(splat(static_cast<float>(q.low - q.zero_point))),
        high(splat(static_cast<float>(q.high - q.zero_point))),
        zero_point(splat_int(q.zero_point)) {}

  HWY_INLINE IntVec operator()(Vec steps) const {
    const Vec raised = on_x86 ? hn::Max(steps, low) : hn::IfThenElse(steps > low, steps, low);
    return nearest(hn::Min(raised, high)) + zero_point;
  }

  Vec low;
  Vec high;
  IntVec zero_point;
};

/// Adds to each lane the four products of its unsigned bytes and its signed ones. On x86 without VNNI, the products
/// are first added in pairs, and the caller sees to it that these fit in 16 bits.
template <bool Vnni>
HWY_INLINE IntVec add_words(IntVec sum, IntVec unsigned_bytes, IntVec signed_bytes) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto total = sum.raw;
  if constexpr (Vnni && HWY_TARGET == HWY_AVX3) {
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
  } else if constexpr (Vnni) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+v"(total) : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
  } else {
    decltype(total) pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(total), "=&v"(pairs)
        : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw), "v"(splat_int(0x00010001).raw));
  }
  return IntVec{total};
#else
  for (int byte = 0; byte < 4; ++byte) {
    const IntVec factor = hn::ShiftRight<24>(hn::ShiftLeftSame(signed_bytes, 24 - 8 * byte));
    sum += factor * hn::And(hn::ShiftRightSame(unsigned_bytes, 8 * byte), splat_int(0xFF));
  }
  return sum;
#endif
}

/// Two add_words() at less cost, where both pairs together fit in 16 bits.
template <bool Vnni>
HWY_INLINE IntVec add_small_words(IntVec sum, IntVec unsigned0, IntVec signed0, IntVec unsigned1, IntVec signed1) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if constexpr (!Vnni) {
    // AVX2 has no register left for the ones.
    HWY_ALIGN static constexpr auto ones = [] {
      std::array<int16_t, 2 * lanes> all{};
      all.fill(1);
      return all;
    }();
    auto total = sum.raw;
    decltype(total) first, second;
    asm("vpmaddubsw %4, %3, %1; vpmaddubsw %6, %5, %2; vpaddw %2, %1, %1; vpmaddwd %7, %1, %1; vpaddd %1, %0, %0"
        : "+v"(total), "=&v"(first), "=&v"(second)
        : "v"(unsigned0.raw), "v"(signed0.raw), "v"(unsigned1.raw), "v"(signed1.raw), "m"(ones));
    return IntVec{total};
  }
#endif
  return add_words<Vnni>(add_words<Vnni>(sum, unsigned0, signed0), unsigned1, signed1);
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
