// Casts between numbers and strings.
#pragma once

#include "tenon/pack.hpp"

namespace tenon {

/// The types that go to and from strings directly. Any other goes through one of these.
inline constexpr TypeSet printed_types = DType::float32 | DType::float64 | DType::int64 | DType::uint64;

/// Floats get the fewest digits that read back as the same number, and no exponent.
void print_numbers(Call& call);
/// A string that is no number is an error. An integer may be given with a fraction, which is dropped.
void parse_numbers(Call& call);

}  // namespace tenon
