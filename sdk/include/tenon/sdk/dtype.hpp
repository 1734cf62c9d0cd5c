// Element types, sets of them, and dispatch from a run-time type to a C++ type.
#pragma once

#include <cstdint>
#include <iterator>
#include <limits>
#include <string>

#include "tenon/sdk/error.hpp"
#include "tenon/sdk/half.hpp"

namespace tenon {

/// Numbered as ONNX's TensorProto.DataType.
// clang-format off
enum class DType : int32_t {
  undefined, float32, uint8, int8, uint16, int16, int32, int64, string, boolean, float16, float64, uint32, uint64,
  complex64, complex128, bfloat16, float8e4m3fn, float8e4m3fnuz, float8e5m2, float8e5m2fnuz, uint4, int4, float4e2m1,
  float8e8m0, uint2, int2, float6e2m3, float6e3m2
};
// clang-format on

namespace detail {

struct DTypeInfo {
  const char* name;
  int bits;
};

inline constexpr DTypeInfo dtype_table[] = {
    {"undefined", 0},      {"float32", 32},  {"uint8", 8},        {"int8", 8},           {"uint16", 16},
    {"int16", 16},         {"int32", 32},    {"int64", 64},       {"string", 64},        {"bool", 8},
    {"float16", 16},       {"float64", 64},  {"uint32", 32},      {"uint64", 64},        {"complex64", 64},
    {"complex128", 128},   {"bfloat16", 16}, {"float8e4m3fn", 8}, {"float8e4m3fnuz", 8}, {"float8e5m2", 8},
    {"float8e5m2fnuz", 8}, {"uint4", 4},     {"int4", 4},         {"float4e2m1", 4},     {"float8e8m0", 8},
    {"uint2", 2},          {"int2", 2},      {"float6e2m3", 6},   {"float6e3m2", 6}};

}  // namespace detail

inline constexpr int dtype_count = static_cast<int>(std::size(detail::dtype_table));

constexpr int bits_of(DType dtype) { return detail::dtype_table[static_cast<int>(dtype)].bits; }

/// Bytes of an element in memory, where types of under 8 bits are not packed.
constexpr int64_t size_of(DType dtype) { return (bits_of(dtype) + 7) / 8; }

inline std::string to_text(DType dtype) { return detail::dtype_table[static_cast<int>(dtype)].name; }

/// From the number in an attribute such as Cast's `to`.
inline DType to_dtype(int64_t number) {
  require(number > 0 && number < dtype_count, number, " is not an element type");
  return static_cast<DType>(number);
}

struct TypeSet {
  constexpr TypeSet() = default;
  constexpr TypeSet(DType dtype) : mask(uint64_t{1} << static_cast<int>(dtype)) {}
  constexpr explicit TypeSet(uint64_t bits) : mask(bits) {}

  constexpr bool contains(DType dtype) const { return (mask & TypeSet(dtype).mask) != 0; }

  std::vector<DType> members() const {
    std::vector<DType> found;
    for (int t = 0; t < dtype_count; ++t) {
      if (contains(static_cast<DType>(t))) found.push_back(static_cast<DType>(t));
    }
    return found;
  }

  uint64_t mask = 0;
};

constexpr TypeSet operator|(TypeSet a, TypeSet b) { return TypeSet(a.mask | b.mask); }
constexpr TypeSet operator|(DType a, DType b) { return TypeSet(a) | TypeSet(b); }
inline std::string to_text(TypeSet types) { return join(types.members()); }

inline constexpr TypeSet halves = DType::float16 | DType::bfloat16;
inline constexpr TypeSet floats = halves | DType::float32 | DType::float64;
inline constexpr TypeSet signed_ints = DType::int8 | DType::int16 | DType::int32 | DType::int64;
inline constexpr TypeSet unsigned_ints = DType::uint8 | DType::uint16 | DType::uint32 | DType::uint64;
inline constexpr TypeSet integers = signed_ints | unsigned_ints;
inline constexpr TypeSet numbers = floats | integers;
inline constexpr TypeSet small_floats = DType::float8e4m3fn | DType::float8e4m3fnuz | DType::float8e5m2 |
                                        DType::float8e5m2fnuz | DType::float8e8m0 | DType::float6e2m3 |
                                        DType::float6e3m2 | DType::float4e2m1;
inline constexpr TypeSet small_ints = DType::uint4 | DType::int4 | DType::uint2 | DType::int2;
inline constexpr TypeSet any_type = numbers | small_floats | small_ints | DType::boolean;
/// For an op that only moves its elements, on the host.
inline constexpr TypeSet any_or_string = any_type | DType::string;

// clang-format off
template <class T> inline constexpr DType dtype_of = DType::undefined;
template <> inline constexpr DType dtype_of<bool> = DType::boolean;
template <> inline constexpr DType dtype_of<int8_t> = DType::int8;
template <> inline constexpr DType dtype_of<int16_t> = DType::int16;
template <> inline constexpr DType dtype_of<int32_t> = DType::int32;
template <> inline constexpr DType dtype_of<int64_t> = DType::int64;
template <> inline constexpr DType dtype_of<uint8_t> = DType::uint8;
template <> inline constexpr DType dtype_of<uint16_t> = DType::uint16;
template <> inline constexpr DType dtype_of<uint32_t> = DType::uint32;
template <> inline constexpr DType dtype_of<uint64_t> = DType::uint64;
template <> inline constexpr DType dtype_of<Float16> = DType::float16;
template <> inline constexpr DType dtype_of<BFloat16> = DType::bfloat16;
template <> inline constexpr DType dtype_of<float> = DType::float32;
template <> inline constexpr DType dtype_of<double> = DType::float64;
// clang-format on

/// Calls f(T{}) for the one of Ts that is `dtype`.
template <class... Ts, class F>
void dispatch(DType dtype, F&& f) {
  if (!((dtype == dtype_of<Ts> && (f(Ts{}), true)) || ...)) fail("the element type ", dtype, " is not supported here");
}

template <class F>
void dispatch_integers(DType dtype, F&& f) {
  dispatch<int64_t, int32_t, uint32_t, uint64_t, int16_t, uint16_t, int8_t, uint8_t>(dtype, f);
}

/// Over `numbers` and bool.
template <class F>
void dispatch_numbers(DType dtype, F&& f) {
  if (integers.contains(dtype)) return dispatch_integers(dtype, f);
  dispatch<float, double, Float16, BFloat16, bool>(dtype, f);
}

/// Calls f with an unsigned integer of the element's size, for code that only moves data.
template <class F>
void dispatch_size(DType dtype, F&& f) {
  switch (size_of(dtype)) {
    case 1: return f(uint8_t{});
    case 2: return f(uint16_t{});
    case 4: return f(uint32_t{});
    case 8: return f(uint64_t{});
    default: fail("the element type ", dtype, " is not supported here");
  }
}

namespace detail {

/// A static_cast, but for a float that the integer type cannot hold, for which C++ defines no result.
template <class To, class From>
To convert_number(From number) {
  if constexpr (std::is_class_v<To>) {
    return static_cast<To>(static_cast<float>(number));
  } else if constexpr (std::is_class_v<From>) {
    return convert_number<To>(static_cast<float>(number));
  } else {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
      constexpr auto lowest = static_cast<double>(std::numeric_limits<To>::min());
      constexpr double beyond = static_cast<double>(std::numeric_limits<To>::max()) + 1;  // 2^n, rounded or not
      const bool fits = (number == lowest || number > lowest - 1) && number < beyond;
      require(fits, "the number ", number, " is outside the range of its integer type, [", lowest, ", ", beyond, ")");
    }
    return static_cast<To>(number);
  }
}

}  // namespace detail

/// Reads `count` elements of any of `numbers` or bool as T. A float that an integer cannot hold is an error.
template <class T>
void load_as(DType dtype, const void* from, int64_t count, T* to) {
  dispatch_numbers(dtype, [&](auto zero) {
    for (int64_t i = 0; i < count; ++i) to[i] = detail::convert_number<T>(static_cast<const decltype(zero)*>(from)[i]);
  });
}

/// The inverse of load_as.
template <class T>
void store_as(DType dtype, const T* from, int64_t count, void* to) {
  dispatch_numbers(dtype, [&](auto zero) {
    using Stored = decltype(zero);
    for (int64_t i = 0; i < count; ++i) static_cast<Stored*>(to)[i] = detail::convert_number<Stored>(from[i]);
  });
}

}  // namespace tenon
