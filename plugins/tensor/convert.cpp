#include "plugins/tensor/convert.hpp"

#include <cmath>
#include <cstring>
#include <limits>

#include "tenon/sdk/threads.hpp"

#define HWY_TARGET_INCLUDE "plugins/tensor/convert.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

template <class From, class To>
void convert_plainly(const void* __restrict source, int64_t count, void* __restrict target) {
  const auto* from = static_cast<const From*>(source);
  auto* to = static_cast<To*>(target);
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

/// The low byte of the whole part, which serves int8 and uint8.
void float_to_byte(const void* source, int64_t count, void* target) {
  const auto* from = static_cast<const float*>(source);
  const hn::Rebind<uint8_t, decltype(df)> bytes;
  const auto convert = [&](Vec x) HWY_ATTR { return hn::DemoteTo(bytes, hn::ConvertTo(di, x) & hn::Set(di, 0xFF)); };
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) hn::StoreU(convert(load(from + i)), bytes, static_cast<uint8_t*>(target) + i);
  for (; i < count; ++i) static_cast<uint8_t*>(target)[i] = hn::GetLane(convert(splat(from[i])));
}

// Highway's emulation of float16 neither rounds nor keeps infinities, so only the instructions are used.
constexpr bool has_half_instructions = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || TENON_NEON;
constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> dh;

void float_to_half(const void* source, int64_t count, void* target) {
  const auto* from = static_cast<const float*>(source);
  auto* to = static_cast<hwy::float16_t*>(target);
  int64_t i = 0;
  for (; has_half_instructions && i + lanes <= count; i += lanes)
    hn::StoreU(hn::DemoteTo(dh, load(from + i)), dh, to + i);
  convert_plainly<float, Float16>(from + i, count - i, to + i);
}

void half_to_float(const void* source, int64_t count, void* target) {
  const auto* from = static_cast<const hwy::float16_t*>(source);
  auto* to = static_cast<float*>(target);
  int64_t i = 0;
  for (; has_half_instructions && i + lanes <= count; i += lanes)
    store(hn::PromoteTo(df, hn::LoadU(dh, from + i)), to + i);
  convert_plainly<Float16, float>(from + i, count - i, to + i);
}

auto direct_conversion(DType from, DType to) -> void (*)(const void*, int64_t, void*) {
  if (to == DType::float32) {
    switch (from) {
      case DType::float16: return half_to_float;
      case DType::bfloat16: return convert_plainly<BFloat16, float>;
      case DType::float64: return convert_plainly<double, float>;
      case DType::boolean:
      case DType::uint8: return convert_plainly<uint8_t, float>;
      case DType::int8: return convert_plainly<int8_t, float>;
      case DType::uint16: return convert_plainly<uint16_t, float>;
      case DType::int16: return convert_plainly<int16_t, float>;
      case DType::int32: return convert_plainly<int32_t, float>;
      case DType::int64: return convert_plainly<int64_t, float>;
      default: return nullptr;
    }
  }
  if (from == DType::float32) {
    switch (to) {
      case DType::float16: return float_to_half;
      case DType::bfloat16: return convert_plainly<float, BFloat16>;
      case DType::float64: return convert_plainly<float, double>;
      case DType::uint8:
      case DType::int8: return float_to_byte;
      default: return nullptr;
    }
  }
  if (!integers.contains(from) || !integers.contains(to)) return nullptr;
  // The result's bits do not depend on its sign, nor, unless it is wider, on the operand's.
  void (*found)(const void*, int64_t, void*) = nullptr;
  dispatch_integers(from, [&]<class From>(From) {
    dispatch_size(to, [&]<class To>(To) {
      found = convert_plainly<std::conditional_t<(sizeof(To) > sizeof(From)), From, std::make_unsigned_t<From>>, To>;
    });
  });
  return found;
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Pairs without a direct conversion go through double or int64, this many elements at a time.
constexpr int64_t chunk = 256;
/// Fewer elements are converted faster than another thread starts.
constexpr int64_t thread_elements = 16384;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// A float of 8 bits or fewer with a sign, an exponent and a mantissa.
struct SmallFloat {
  static SmallFloat of(DType dtype) {
    switch (dtype) {
      case DType::float8e4m3fn: return {3, 7, 0x80, 0x7E, 0x7F, 0x7F};
      case DType::float8e4m3fnuz: return {3, 8, 0x80, 0x7F, 0x80, 0x80};
      case DType::float8e5m2: return {2, 15, 0x80, 0x7B, 0x7E, 0x7C};
      case DType::float8e5m2fnuz: return {2, 16, 0x80, 0x7F, 0x80, 0x80};
      case DType::float6e2m3: return {3, 1, 0x20, 0x1F, 0x20, 0x1F};
      case DType::float6e3m2: return {2, 3, 0x20, 0x1F, 0x20, 0x1F};
      default: return {1, 1, 0x8, 0x7, 0x8, 0x7};
    }
  }

  /// The "fnuz" types use the code of -0 for NaN.
  bool has_negative_zero() const { return overflow != sign; }

  double decode(uint8_t code) const {
    const int magnitude = code & (sign - 1);
    if (code == sign && !has_negative_zero()) return not_a_number;
    const int exponent = std::max(magnitude >> mantissa_bits, 1);
    double value = std::ldexp(magnitude - ((exponent - 1) << mantissa_bits), exponent - bias - mantissa_bits);
    if (magnitude > largest) value = magnitude == overflow && overflow != nan ? HUGE_VAL : not_a_number;
    return (code & sign) != 0 ? -value : value;
  }

  uint8_t encode(double value, bool saturate) const {
    const int sign_bit = std::signbit(value) ? sign : 0;
    if (std::isnan(value)) return nan | sign_bit;
    const double size = std::min(std::fabs(value), 0x1p20);  // beyond every type's range
    const int exponent = std::ilogb(std::max(size, std::ldexp(1.0, 1 - bias)));
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, mantissa_bits - exponent)));
    const int magnitude = ((exponent + bias - 1) << mantissa_bits) + steps;
    if (magnitude > largest) return (saturate ? largest : overflow) | sign_bit;
    return magnitude == 0 && !has_negative_zero() ? 0 : magnitude | sign_bit;
  }

  int mantissa_bits;
  int bias;
  int sign;  // the rest are codes
  int largest;
  int nan;
  int overflow;
};

// float8e8m0 is 2^(code - 127).
constexpr int power_bias = 127;
constexpr uint8_t power_nan = 0xFF;

uint8_t encode_power(double value, Narrowing narrowing) {
  if (std::isnan(value)) return power_nan;
  int exponent = 0;
  const double mantissa = 2 * std::frexp(std::clamp(std::fabs(value), 0x1p-200, 0x1p200), &exponent);  // in [1, 2)
  const bool up = narrowing.exponent == Narrowing::Exponent::up
                      ? mantissa > 1
                      : narrowing.exponent == Narrowing::Exponent::nearest && mantissa >= 1.5;
  const int code = exponent - 1 + (up ? 1 : 0) + power_bias;
  const int saturated = std::clamp(code, 0, power_nan - 1);
  return code == saturated || narrowing.saturate ? saturated : power_nan;
}

/// Rounds to odd, so that rounding again to 16 bits gives what rounding once would.
float to_odd_float(double value) {
  const auto rounded = static_cast<float>(value);
  const auto bits = bit_cast<uint32_t>(rounded);
  if (rounded == value || !std::isfinite(rounded) || bits % 2 == 1) return rounded;
  return bit_cast<float>(std::fabs(value) > std::fabs(rounded) ? bits + 1 : bits - 1);
}

/// The bits of the int64 or uint64 that is nearest to the value's whole part; 0 for NaN. As in ml_dtypes, which ONNX's
/// tests follow, it is also 0 if an integer of under 8 bits cannot hold that.
int64_t to_integer(double value, DType dtype) {
  if (std::isnan(value)) return 0;
  if (small_ints.contains(dtype)) {
    const auto [lowest, highest] = integer_range(dtype);
    if (value <= lowest - 1 || value >= highest + 1) return 0;
  }
  if (value < 0x1p63) return static_cast<int64_t>(std::max(value, -0x1p63));
  if (dtype != DType::uint64) return INT64_MAX;
  return static_cast<int64_t>(value < 0x1p64 ? static_cast<uint64_t>(value) : UINT64_MAX);
}

bool is_signed_integer(DType dtype) { return (signed_ints | DType::int4 | DType::int2).contains(dtype); }
bool is_integer(DType dtype) { return (integers | small_ints).contains(dtype); }

void read_integers(DType dtype, const uint8_t* from, int64_t count, int64_t* to) {
  if (!small_ints.contains(dtype)) return load_as(dtype, from, count, to);
  const int sign = is_signed_integer(dtype) ? 1 << (bits_of(dtype) - 1) : 0;
  for (int64_t i = 0; i < count; ++i) to[i] = (from[i] ^ sign) - sign;
}

void write_integers(DType dtype, const int64_t* from, int64_t count, uint8_t* to) {
  if (!small_ints.contains(dtype)) return store_as(dtype, from, count, to);
  for (int64_t i = 0; i < count; ++i) to[i] = from[i] & ((1 << bits_of(dtype)) - 1);
}

void read_reals(DType dtype, const uint8_t* from, int64_t count, double* to) {
  if (small_ints.contains(dtype)) {
    int64_t whole[chunk];
    read_integers(dtype, from, count, whole);
    std::copy_n(whole, count, to);
  } else if (dtype == DType::float8e8m0) {
    for (int64_t i = 0; i < count; ++i)
      to[i] = from[i] == power_nan ? not_a_number : std::ldexp(1.0, from[i] - power_bias);
  } else if (small_floats.contains(dtype)) {
    const SmallFloat format = SmallFloat::of(dtype);
    for (int64_t i = 0; i < count; ++i) to[i] = format.decode(from[i]);
  } else {
    load_as(dtype, from, count, to);
  }
}

void write_reals(DType dtype, Narrowing narrowing, double* from, int64_t count, uint8_t* to) {
  if (is_integer(dtype)) {
    int64_t whole[chunk];
    for (int64_t i = 0; i < count; ++i) whole[i] = to_integer(from[i], dtype);
    write_integers(dtype, whole, count, to);
  } else if (dtype == DType::float8e8m0) {
    for (int64_t i = 0; i < count; ++i) to[i] = encode_power(from[i], narrowing);
  } else if (small_floats.contains(dtype)) {
    const SmallFloat format = SmallFloat::of(dtype);
    for (int64_t i = 0; i < count; ++i) to[i] = format.encode(from[i], narrowing.saturate);
  } else {
    if (halves.contains(dtype)) std::transform(from, from + count, from, to_odd_float);
    store_as(dtype, from, count, to);
  }
}

}  // namespace

Converter::Converter(DType from, DType to, Narrowing narrowing)
    : from_(from), to_(to), narrowing_(narrowing), direct_(TENON_DISPATCH(direct_conversion)(from, to)) {
  require(any_type.contains(from) && any_type.contains(to), "converting ", from, " to ", to, " is not supported");
}

void Converter::operator()(const void* from, int64_t count, void* to) const {
  if (direct_ != nullptr) return direct_(from, count, to);
  for (int64_t done = 0; done < count; done += chunk) {
    const int64_t length = std::min(chunk, count - done);
    const uint8_t* source = static_cast<const uint8_t*>(from) + done * size_of(from_);
    uint8_t* target = static_cast<uint8_t*>(to) + done * size_of(to_);
    if (from_ == to_) {
      std::memcpy(target, source, length * size_of(to_));
    } else if ((is_integer(from_) || from_ == DType::boolean) && (is_integer(to_) || to_ == DType::boolean)) {
      int64_t whole[chunk];
      read_integers(from_, source, length, whole);
      write_integers(to_, whole, length, target);
    } else {
      double reals[chunk];
      read_reals(from_, source, length, reals);
      write_reals(to_, narrowing_, reals, length, target);
    }
  }
}

void Converter::operator()(TensorView from, void* to) const {
  parallel_for(from.count(), thread_elements, [&](int64_t begin, int64_t end) {
    (*this)(from.raw() + begin * size_of(from_), end - begin, static_cast<std::byte*>(to) + begin * size_of(to_));
  });
}

std::pair<double, double> integer_range(DType dtype) {
  const double values = std::ldexp(1.0, bits_of(dtype));
  const double lowest = is_signed_integer(dtype) ? -values / 2 : 0;
  return {lowest, lowest + values - 1};
}

}  // namespace tenon
#endif
