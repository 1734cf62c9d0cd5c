// Shorthand for rules that work on quantized values.
#pragma once

#include "plugins/common/images.hpp"
#include "plugins/common/index_arithmetic.hpp"

namespace tenon {

inline constexpr TypeSet byte_types = DType::int8 | DType::uint8;
/// The types of quantized weights that products read as they are.
inline constexpr TypeSet weight_codes = byte_types | small_ints;
inline constexpr TypeSet signed_codes = DType::int8 | DType::int4 | DType::int2;

/// Whether a scale or a zero point certainly has one element.
inline bool is_per_tensor(Value parameter) { return parameter.has_rank() && parameter.dims().product() == 1; }

/// Splits each byte along the last axis into its codes of 1, 2, 4 or 8 bits, by default from the low bits up.
inline Value unpack_codes(Value bytes, int bits, bool high_first = false) {
  if (bits == 8) return bytes;
  Ints shifts;
  for (int shift = 0; shift < 8; shift += bits) shifts.push_back(high_first ? 8 - bits - shift : shift);
  const Value distances = constant(DType::uint8, {std::ssize(shifts)}, shifts);
  const Value shifted = emit("BitShift", {unsqueeze(bytes, {-1}), distances}, {{"direction", "RIGHT"}});
  return merge_axes(emit("BitwiseAnd", {shifted, scalar(DType::uint8, (1 << bits) - 1)}), -2);
}

}  // namespace tenon
