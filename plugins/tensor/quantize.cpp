// Linear quantization: q = saturate(round(x / scale) + zero_point), and x = (q - zero_point) * scale.
#include <cmath>
#include <limits>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/tensor/convert.hpp"
#include "tenon/pack.hpp"

#define HWY_TARGET_INCLUDE "plugins/tensor/quantize.cpp"
#include "plugins/common/bytes-inl.hpp"

// In these loops a scale or a zero point has one element, or with `varies` one for each of x.
HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

template <class Part>
HWY_INLINE Vec parameter(const float* values, bool varies, int64_t i, Part part) {
  return varies ? part.load(values + i) : splat(*values);
}

void divide(float* x, int64_t count, const float* scale, bool varies) {
  for_vectors(count, [&](int64_t i, auto part)
                         HWY_ATTR { part.store(part.load(x + i) / parameter(scale, varies, i, part), x + i); });
}

void round_and_shift(float* x, int64_t count, const float* zero, bool varies, float low, float high) {
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    const Vec shifted = hn::Round(part.load(x + i)) + parameter(zero, varies, i, part);
    part.store(at_most(at_least(shifted, splat(low)), splat(high)), x + i);
  });
}

void shift_and_scale(float* x, int64_t count, const float* scale, const float* zero, bool varies) {
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    part.store((part.load(x + i) - parameter(zero, varies, i, part)) * parameter(scale, varies, i, part), x + i);
  });
}

/// In one pass, for activations. `low` is the least code, and NaN becomes 0.
void quantize_to_bytes(const float* x, int64_t count, float scale, float zero, float low, uint8_t* y) {
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    const Vec steps = part.load(x + i) / splat(scale);
    const Vec bounded = at_most(at_least(steps, splat(low - zero)), splat(low + 255 - zero));
    const IntVec codes = nearest(hn::IfThenElse(hn::IsNaN(steps), splat(-zero), bounded));
    store_bytes(codes + hn::Set(di, static_cast<int32_t>(zero)), y + i, part);
  });
}

void dequantize_bytes(const uint8_t* x, int64_t count, float scale, float zero, float low, float* y) {
  const IntVec flip = hn::Set(di, low < 0 ? 0x80 : 0);
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    part.store((to_floats(hn::Xor(load_bytes(x + i, part), flip)) - splat(zero - low)) * splat(scale), y + i);
  });
}

/// The least and the greatest of 0 and the elements that are not NaN.
std::pair<float, float> range_with_zero(const float* x, int64_t count) {
  Vec low = zeros();
  Vec high = zeros();
  for_vectors(count, [&](int64_t i, auto part) HWY_ATTR {
    low = at_most(low, part.load(x + i));
    high = at_least(high, part.load(x + i));
  });
  return {-max_of(hn::Neg(low)), max_of(high)};
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Elements pass through float in pieces that stay in the L1 cache.
constexpr int64_t piece = 1024;
/// Fewer elements are done faster than another thread starts.
constexpr int64_t thread_elements = 16384;

constexpr TypeSet float8s = DType::float8e4m3fn | DType::float8e4m3fnuz | DType::float8e5m2 | DType::float8e5m2fnuz;
constexpr TypeSet quantized_ints = small_ints | DType::int8 | DType::uint8 | DType::int16 | DType::uint16;
constexpr TypeSet quantized_types =
    quantized_ints | float8s | DType::float6e2m3 | DType::float6e3m2 | DType::float4e2m1;
constexpr TypeSet real_types = halves | DType::float32;

/// Consecutive elements, as floats, with their parameters.
struct Piece {
  float* x;
  int64_t count;
  const float* scale;
  const float* zero;
  bool varies;
};

/// Which parameter goes with each element of x, seen as [outer, length, inner].
struct Granularity {
  static Granularity whole(int64_t count) { return {1, count, 1, false}; }

  static Granularity of(const Prepare& p) {
    const Shape shape = p.input(0).shape();
    if (p.input(1).count() == 1) return whole(shape.product());
    const int axis = normalize_axis(p.attribute<int64_t>("axis"), shape.size());
    const auto block = p.attribute<int64_t>("block_size");
    return {shape[axis], shape.product(axis + 1), std::clamp<int64_t>(block, 1, shape[axis] + 1), block > 0};
  }

  struct Stretch {
    int64_t parameter;
    int64_t count;
    bool varies;
  };

  /// From this element on, `count` of them share one parameter or have consecutive ones.
  Stretch at(int64_t element) const {
    const int64_t row = element / inner;
    const int64_t column = element % inner;
    const int64_t step = row % length;
    if (!blocked) return inner == 1 ? Stretch{step, length - step, true} : Stretch{step, inner - column, false};
    const int64_t first = (row / length * ceil_div(length, block) + step / block) * inner;
    if (inner == 1) return {first, std::min(block - step % block, length - step), false};
    return {first + column, inner - column, true};
  }

  int64_t length;
  int64_t inner;
  int64_t block;
  bool blocked;
};

/// Converts x to float piece by piece, lets `change` work on each, and converts them to y's type.
void map_pieces(TensorView x, TensorView y, const Granularity& granularity, const float* scales, const float* zeros,
                const Converter& write, const std::function<void(const Piece&)>& change) {
  const Converter read(x.dtype(), DType::float32);
  const int64_t x_size = size_of(x.dtype());
  const int64_t y_size = size_of(y.dtype());
  parallel_for(x.count(), thread_elements, [&](int64_t begin, int64_t end) {
    float values[piece];
    for (int64_t start = begin; start < end; start += piece) {
      const int64_t count = std::min(piece, end - start);
      read(x.raw() + start * x_size, count, values);
      for (int64_t done = 0; done < count;) {
        const auto [parameter, length, varies] = granularity.at(start + done);
        change({values + done, std::min(length, count - done), scales + parameter, zeros + parameter, varies});
        done += length;
      }
      write(values, count, y.raw() + start * y_size);
    }
  });
}

/// The kernel of an op with the inputs x, scale and zero point.
Run prepare_pieces(Prepare& p, Narrowing narrowing, std::function<void(const Piece&)> change) {
  const Granularity granularity = Granularity::of(p);
  const Converter write(DType::float32, p.output(0).dtype(), narrowing);
  const int64_t count = p.input(1).count();
  const auto scales = p.scratch<float>(count);
  const auto zeros = p.scratch<float>(count);
  return [=, change = std::move(change)](Call& call) {
    Converter(call.input(1).dtype(), DType::float32)(call.input(1), scales(call));
    if (call.input(2)) {
      Converter(call.input(2).dtype(), DType::float32)(call.input(2), zeros(call));
    } else {
      std::fill_n(zeros(call), count, 0.0F);
    }
    map_pieces(call.input(0), call.output(0), granularity, scales(call), zeros(call), write, change);
  };
}

void infer_pieces(Infer& c) {
  like_input(c);
  const auto block = c.attribute<int64_t>("block_size");
  require(block >= 0, "block_size is negative: ", block);
  if (c.input(1).count() == 1) {
    require(!c.input(2) || c.input(2).count() == 1, "the scale has one element, but the zero point has more");
    return;
  }
  Dims expected = c.input(0).dims();
  Dim& length = expected[c.attribute<int64_t>("axis")];
  if (block > 0) length = (length + (block - 1)) / block;
  if (block == 0) expected = {length};
  c.expect(1, "the scale", expected);
  c.expect(2, "the zero point", expected);
}

/// An attribute that names one of these types, or is 0 for `fallback`.
DType type_attribute(const Signature& node, const char* name, TypeSet allowed, DType fallback) {
  const DType dtype = node.attribute<int64_t>(name) == 0 ? fallback : node.attribute<DType>(name);
  require(allowed.contains(dtype), name, " is ", dtype, ", but one of ", allowed, " is expected");
  return dtype;
}

void infer_quantize(Infer& c) {
  const TypeSet allowed = c.input(2) ? TypeSet(c.input(2).dtype()) : quantized_types;
  c.set_dtype(0, type_attribute(c, "output_dtype", allowed, c.input(2) ? c.input(2).dtype() : DType::uint8));
  infer_pieces(c);
}

/// Whether a node converts between float32 and bytes, with one scale of float32.
bool converts_plain_bytes(const Prepare& p, TypeView real, TypeView codes) {
  return real.dtype() == DType::float32 && (codes.dtype() == DType::int8 || codes.dtype() == DType::uint8) &&
         p.input(1).dtype() == DType::float32 && p.input(1).count() == 1;
}

/// Runs quantize_to_bytes() or dequantize_bytes() on a node's whole input.
template <class From, class To>
void convert_bytes(const Call& call, void (*loop)(const From*, int64_t, float, float, float, To*), float scale,
                   float zero) {
  const bool is_signed = call.input(0).dtype() == DType::int8 || call.output(0).dtype() == DType::int8;
  const auto* x = call.input(0).raw<From>();
  auto* y = call.output(0).raw<To>();
  parallel_for(call.input(0).count(), thread_elements, [&](int64_t begin, int64_t end) {
    loop(x + begin, end - begin, scale, zero, is_signed ? -128 : 0, y + begin);
  });
}

template <class Loop>
Run run_on_bytes(Loop loop) {
  return [=](Call& call) {
    convert_bytes(call, loop, *call.in<float>(1), call.input(2) ? call.input(2).scalar<float>() : 0);
  };
}

Run prepare_quantize(Prepare& p) {
  const DType dtype = p.output(0).dtype();
  const DType scale_type = p.input(1).dtype();
  const DType precision =
      type_attribute(p, "precision", real_types, real_types.contains(scale_type) ? scale_type : DType::float32);
  if (precision == DType::float32 && converts_plain_bytes(p, p.input(0), p.output(0)))
    return run_on_bytes(TENON_DISPATCH(quantize_to_bytes));
  const Converter narrow(DType::float32, precision);
  const Converter widen(precision, DType::float32);
  const std::pair<float, float> range = integer_range(dtype);
  return prepare_pieces(p, {p.attribute<bool>("saturate")}, [=](const Piece& at) {
    TENON_DISPATCH(divide)(at.x, at.count, at.scale, at.varies);
    if (precision != DType::float32) {
      uint16_t rounded[piece];
      narrow(at.x, at.count, rounded);
      widen(rounded, at.count, at.x);
    }
    if (quantized_ints.contains(dtype)) {
      TENON_DISPATCH(round_and_shift)(at.x, at.count, at.zero, at.varies, range.first, range.second);
    } else {
      for (int64_t i = 0; i < at.count; ++i) at.x[i] += at.zero[at.varies ? i : 0];
    }
  });
}

void infer_dequantize(Infer& c) {
  c.set_dtype(0, type_attribute(c, "output_dtype", real_types, c.input(1).dtype()));
  infer_pieces(c);
}

// The gradients follow the straight-through rule: rounding counts as the identity, and saturation as a Clip.

/// Whether a scale or a zero point serves the whole tensor.
bool is_single(Value parameter) { return parameter.has_rank() && parameter.dims().product() == 1; }

/// Which parameter each position along the node's axis has, where there is one for each block.
Value block_numbers(const Node& node, int axis) {
  return iota(axis_size(node.input(0), axis)) / ints({node.attribute<int64_t>("block_size")});
}

/// A scale or a zero point as float32, in a shape that broadcasts against the node's x.
Value spread(const Node& node, Value parameter) {
  parameter = cast(parameter, DType::float32);
  if (is_single(parameter)) return as_scalar(parameter);
  const int rank = node.input(0).rank();
  const int axis = normalize_axis(node.attribute<int64_t>("axis"), rank);
  if (node.attribute<int64_t>("block_size") > 0) return gather(parameter, block_numbers(node, axis), axis);
  return along_axis(parameter, rank - 1 - axis);
}

/// Sums terms in the shape of x into the shape of the scale.
Value collect(const Node& node, Value terms) {
  const Value scale = node.input(1);
  if (is_single(scale) || node.attribute<int64_t>("block_size") == 0) {
    return reshape(sum_like(terms, spread(node, scale)), shape_of(scale));
  }
  const int axis = normalize_axis(node.attribute<int64_t>("axis"), node.input(0).rank());
  return gather_grad(terms, block_numbers(node, axis), scale, axis);
}

/// The least and the greatest value of a quantized type.
std::pair<float, float> quantized_range(DType dtype) {
  if (quantized_ints.contains(dtype)) return integer_range(dtype);
  float top = std::numeric_limits<float>::max();
  std::byte saturated{};
  Converter(DType::float32, dtype, {.saturate = true})(&top, 1, &saturated);
  Converter(dtype, DType::float32)(&saturated, 1, &top);
  return {-top, top};
}

void quantize_gradient(Gradient& g) {
  const DType dtype = g.output(0).dtype();
  const Value scale = spread(g, g.input(1));
  const Value steps = cast(g.input(0), DType::float32) / scale;
  Value unsaturated = quantized_ints.contains(dtype) ? emit("Round", {steps}) : steps;
  if (g.input(2)) unsaturated = unsaturated + spread(g, g.input(2));
  const auto [low, high] = quantized_range(dtype);
  const Value inside = emit("And", {unsaturated >= low, unsaturated <= high});
  const Value dx = where(inside, g.output_grad(0) / scale, 0);
  g.set(0, dx);
  if (g.needs(1)) g.set(1, collect(g, where(inside, -dx * steps, 0)));
  g.zero(2);
}

void dequantize_gradient(Gradient& g) {
  const Value dy = cast(g.output_grad(0), DType::float32);
  if (g.needs(0)) g.set(0, dy * spread(g, g.input(1)));
  if (g.needs(1)) {
    const Value x = cast(g.input(0), DType::float32);
    g.set(1, collect(g, dy * (g.input(2) ? x - spread(g, g.input(2)) : x)));
  }
  g.zero(2);
}

// The scale and the zero point count as fixed, so that dequantizing gives x its gradient whole.
void dynamic_quantize_gradient(Gradient& g) {
  if (!g.output_grad(0)) return g.zero(0);
  g.set(0, g.output_grad(0) / g.output(1));
}

Run prepare_dequantize(Prepare& p) {
  if (converts_plain_bytes(p, p.output(0), p.input(0))) return run_on_bytes(TENON_DISPATCH(dequantize_bytes));
  return prepare_pieces(p, {}, [](const Piece& at) {
    TENON_DISPATCH(shift_and_scale)(at.x, at.count, at.scale, at.zero, at.varies);
  });
}

constexpr float byte_max = 255;

Values expand_dynamic_quantize(Rule& r) {
  const Value x = r.input(0);
  const Value zero = scalar(DType::float32, 0);
  const Value low = emit("Min", {reduce("ReduceMin", x), zero});
  const Value span = emit("Max", {reduce("ReduceMax", x), zero}) - low;
  const Value scale = where(span > 0, span / byte_max, 1.0);
  const Value zero_point = emit("QuantizeLinear", {-low, scale});
  return {emit("QuantizeLinear", {x, scale, zero_point}), scale, zero_point};
}

Run prepare_dynamic_quantize(Prepare& p) {
  const auto ranges = p.scratch<std::pair<float, float>>(thread_count());
  return [ranges, threads = thread_count()](Call& call) {
    const TensorView x = call.input(0);
    std::fill_n(ranges(call), threads, std::pair(0.0F, 0.0F));
    parallel_for(x.count(), thread_elements, [&](int64_t begin, int64_t end, int thread) {
      ranges(call)[thread] = TENON_DISPATCH(range_with_zero)(x.data<float>() + begin, end - begin);
    });
    float low = 0;
    float high = 0;
    for (int thread = 0; thread < threads; ++thread) {
      low = std::min(low, ranges(call)[thread].first);
      high = std::max(high, ranges(call)[thread].second);
    }
    const float scale = high > low ? (high - low) / byte_max : 1;
    const float zero = std::nearbyint(std::fmin(-low / scale, byte_max));
    *call.out<float>(1) = scale;
    *call.out<uint8_t>(2) = static_cast<uint8_t>(zero);
    convert_bytes(call, TENON_DISPATCH(quantize_to_bytes), scale, zero);
  };
}

Op with_granularity(const Op& op) {
  return op.attribute("axis", 1).attribute("block_size", 0).attribute("output_dtype", 0);
}

}  // namespace

TENON_OPS(pack) {
  with_granularity(pack.op("QuantizeLinear", 10))
      .doc("y = saturate(round(x / y_scale) + y_zero_point), with parameters per tensor, axis or block.")
      .input("x", "T1")
      .input("y_scale", real_types | DType::int32 | DType::float8e8m0, param::setting)
      .input("y_zero_point", quantized_types, param::optional | param::setting)
      .output("y", quantized_types)
      .type("T1", real_types | DType::int32)
      .attribute("saturate", 1)
      .attribute("precision", 0)
      .traits(trait::surrogate_gradient)
      .shape(infer_quantize)
      .gradient(quantize_gradient)
      .kernel(real_types | DType::int32, prepare_quantize)
      .example("[2, 19], float32[]{0.01}");

  with_granularity(pack.op("DequantizeLinear", 10))
      .doc("y = (x - x_zero_point) * x_scale, with parameters per tensor, axis or block.")
      .input("x", "T1")
      .input("x_scale", real_types | DType::float8e8m0, param::setting)
      .input("x_zero_point", "T1", param::optional | param::setting)
      .output("y", real_types)
      .type("T1", quantized_types | DType::int32)
      .traits(trait::surrogate_gradient)
      .shape(infer_dequantize)
      .gradient(dequantize_gradient)
      .kernel(quantized_types | DType::int32, prepare_dequantize)
      .example("int8[2, 19] in -99..99, float32[] in 0.1..1");

  pack.op("DynamicQuantizeLinear", 11)
      .doc("Quantizes to uint8 with the scale and zero point that cover x's range and 0.")
      .input("x", DType::float32)
      .output("y", DType::uint8)
      .output("y_scale", DType::float32)
      .output("y_zero_point", DType::uint8)
      .shape([](Infer& c) {
        c.set(1, {});
        c.set(2, {});
        like_input(c);
      })
      .traits(trait::surrogate_gradient)
      .gradient(dynamic_quantize_gradient)
      .expansion(expand_dynamic_quantize)
      .kernel(DType::float32, prepare_dynamic_quantize);
}

}  // namespace tenon
#endif
