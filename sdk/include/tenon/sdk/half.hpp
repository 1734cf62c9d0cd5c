// The 16-bit float types. They only store; arithmetic goes through float.
#pragma once

#include <cstdint>
#include <cstring>

namespace tenon {

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Float16 {
  Float16() = default;

  /// Rounds to nearest, ties to even.
  explicit Float16(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7FFFFFFFU;
    uint32_t half = 0;
    if (magnitude >= 0x47800000U) {  // 2^16 or more, or NaN
      half = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < 0x38800000U) {  // subnormal: beside 0.5, a float's last place is 2^-24, as a half's is
      half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      half = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<uint16_t>(half | ((word >> 16) & 0x8000U));
  }

  operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    uint32_t word = (magnitude << 13) + (112U << 23);
    if (magnitude >= 0x7C00U) word |= 0x7F800000U;
    if (magnitude < 0x0400U) word = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return bit_cast<float>(word | (uint32_t{bits} & 0x8000U) << 16);
  }

  uint16_t bits;
};

struct BFloat16 {
  BFloat16() = default;

  /// Rounds to nearest, ties to even.
  explicit BFloat16(float value) {
    const auto word = bit_cast<uint32_t>(value);
    const bool nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<uint16_t>(nan ? (word >> 16) | 0x40U : (word + 0x7FFFU + ((word >> 16) & 1U)) >> 16);
  }

  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

}  // namespace tenon
