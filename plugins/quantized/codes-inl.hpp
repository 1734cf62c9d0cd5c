// Rounding to codes, and sums of the products of bytes, which Highway 1.0 lacks.
#include <array>
#include <cstring>
#include <utility>

#include "plugins/common/bytes-inl.hpp"
#include "plugins/common/product-inl.hpp"
#include "plugins/quantized/integers/bytes.hpp"
#include "plugins/quantized/machine.hpp"

#if defined(TENON_CODES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_CODES_INL
#undef TENON_CODES_INL
#else
#define TENON_CODES_INL
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

inline constexpr bool on_x86 = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

/// Whether some processors of this target have what has_vnni() asks about.
inline constexpr bool may_have_vnni = on_x86 || TENON_NEON;

HWY_INLINE IntVec splat_int(int32_t x) { return hn::Set(di, x); }

/// Four bytes, at any address, in every lane.
HWY_INLINE IntVec splat_word(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return splat_int(word);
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

#if TENON_NEON
/// Adds to each lane the four products of its signed bytes. Arm's instruction for that cannot mix the two signs.
template <bool Vnni>
HWY_INLINE IntVec add_signed_words(IntVec sum, IntVec a, IntVec b) {
  if constexpr (Vnni) {
#ifdef __ARM_FEATURE_DOTPROD
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
#else
    // The assembler takes the instruction only from this version of the architecture on.
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
#endif
    return sum;
  }
  const int8x16_t left = vreinterpretq_s8_s32(a.raw);
  const int8x16_t right = vreinterpretq_s8_s32(b.raw);
  const int32x4_t low_pairs = vpaddlq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)));
  const int32x4_t high_pairs = vpaddlq_s16(vmull_high_s8(left, right));
  return sum + IntVec(vpaddq_s32(low_pairs, high_pairs));
}

/// Each unsigned byte less 128, as a signed one.
HWY_INLINE IntVec lowered(IntVec unsigned_bytes) { return hn::Xor(unsigned_bytes, splat_word("\x80\x80\x80\x80")); }
#endif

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
#elif TENON_NEON
  const IntVec missing = add_signed_words<Vnni>(hn::Zero(di), lowered(hn::Zero(di)), signed_bytes);
  return add_signed_words<Vnni>(sum - missing, lowered(unsigned_bytes), signed_bytes);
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
