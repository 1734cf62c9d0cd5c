// Keeps weights quantized: a product, a convolution or a lookup that reads them through DequantizeLinear gets the
// codes. If the activations come through one too, the sums are taken in integers.
#include <algorithm>

#include "plugins/common/patterns.hpp"
#include "plugins/quantized/blocks/weights.hpp"
#include "plugins/quantized/quantization.hpp"

namespace tenon {
namespace {

/// So many products of two bytes less their zero points cannot overflow 32 bits.
constexpr int64_t max_integer_terms = INT32_MAX / (255 * 255);

/// Constant codes, and the DequantizeLinear that reads them.
struct QuantizedWeights {
  explicit QuantizedWeights(Value weights) {
    const Node found = weights.producer("DequantizeLinear");
    if (!found || !found.input(0).constant() || !found.input(1).has_shape()) return;
    node = found;
    codes = node.input(0);
    scales = node.input(1);
    zero_points = node.input(2);
    if (is_per_tensor(scales)) return;
    axis = normalize_axis(node.attribute<int64_t>("axis"), codes.rank());
    block_size = node.attribute<int64_t>("block_size");
  }

  explicit operator bool() const { return static_cast<bool>(node); }

  /// Whether they are bytes whose parameters vary along this axis at most.
  bool are_bytes_along(int channel_axis) const {
    const bool is_float32 = node.output(0).dtype() == DType::float32 && scales.dtype() == DType::float32;
    const bool sums_fit = codes.count() <= max_integer_terms * codes.size(channel_axis);
    return is_float32 && sums_fit && byte_types.contains(codes.dtype()) && block_size == 0 &&
           axis.value_or(channel_axis) == channel_axis;
  }

  Node node;
  Value codes;
  Value scales;
  Value zero_points;
  std::optional<int> axis;  // along which the parameters vary
  int64_t block_size = 0;
};

/// The sums of `op` on the codes of both sides, scaled.
Value integer_sums(const char* op, const Node& activations, Value x, const QuantizedWeights& weights, Value w,
                   const Attributes& attributes = {}) {
  const Value x_zero = activations.input(2) ? as_scalar(activations.input(2)) : Value();
  const Value w_zero = weights.zero_points ? as_vector(weights.zero_points) : Value();
  const Value scale = as_scalar(activations.input(1)) * (weights.axis ? weights.scales : as_scalar(weights.scales));
  return cast(emit(op, {x, w, x_zero, w_zero}, attributes), DType::float32) * scale;
}

/// The zero point, if all are one number.
std::optional<int> common_zero_point(Value zero_points) {
  if (!zero_points) return 0;
  const TensorView known = zero_points.constant();
  if (!known || known.count() == 0) return std::nullopt;
  const auto* codes = known.raw<uint8_t>();
  if (std::any_of(codes, codes + known.count(), [&](uint8_t code) { return code != codes[0]; })) return std::nullopt;
  const int range = 1 << bits_of(known.dtype());
  const int code = codes[0] % range;
  return signed_codes.contains(known.dtype()) && code >= range / 2 ? code - range : code;
}

Values multiply_by_codes(Rule& r) {
  const Value a = r.input(0);
  Value b = r.input(1);
  if (r.device() != "cpu" || a.dtype() != DType::float32 || !b.has_rank() || b.rank() != 2) return {};
  int k_axis = 0;
  for (Node node = b.producer(); node.is("Transpose") || node.is("Cast"); node = b.producer()) {
    if (node.is("Cast") && b.dtype() != DType::float32) return {};
    if (node.is("Transpose") && node.attribute_or("perm", Ints{1, 0}) == Ints{1, 0}) k_axis = 1 - k_axis;
    b = node.input(0);
  }
  const QuantizedWeights weights(b);
  if (!weights || !weight_codes.contains(weights.codes.dtype())) return {};
  if (const Node activations = byte_dequantizer(a); activations && weights.are_bytes_along(1 - k_axis)) {
    const Value codes = k_axis == 1 ? transpose(weights.codes, {1, 0}) : weights.codes;
    return integer_sums("MatMulInteger", activations, activations.input(0), weights, codes);
  }
  const int varying_axis = weights.block_size > 0 ? k_axis : 1 - k_axis;
  if (weights.axis.value_or(varying_axis) != varying_axis || weights.block_size % block_granule != 0) return {};
  const auto as_matrix = [&](Value parameter) {
    if (weights.block_size == 0) parameter = reshape(parameter, k_axis == 1 ? ints({-1, 1}) : ints({1, -1}));
    return cast(parameter, DType::float32);
  };
  const std::optional<int> zero_point = common_zero_point(weights.zero_points);
  return emit("ai.tenon.DequantizeMatMul",
              {a, weights.codes, as_matrix(weights.scales), zero_point ? Value() : as_matrix(weights.zero_points)},
              {{"transB", k_axis}, {"block_size", weights.block_size}, {"zero_point", zero_point.value_or(0)}});
}

Values convolve_codes(Rule& r) {
  const QuantizedWeights weights(r.input(1));
  if (r.device() != "cpu" || !weights || !weights.are_bytes_along(0)) return {};
  // The first layer's input is still being made channels-last.
  const Node reordering = r.input(0).producer("Transpose");
  const Node activations = byte_dequantizer(reordering ? reordering.input(0) : r.input(0));
  if (!activations) return {};
  const Value x =
      reordering ? emit("Transpose", {activations.input(0)}, reordering.attributes()) : activations.input(0);
  const Value y =
      integer_sums("ai.tenon.ChannelsLastConvInteger", activations, x, weights, weights.codes, r.attributes());
  return r.input(2) ? y + reshape(r.input(2), shape_of(weights.codes, 0, 1)) : y;
}

/// Dequantizes only what is looked up.
Values gather_codes(Rule& r) {
  const QuantizedWeights table(r.input(0));
  if (!table) return {};
  const int axis = normalize_axis(r.attribute<int64_t>("axis"), table.codes.rank());
  if (table.block_size > 0 && table.axis == axis) return {};
  const Value indices = as_vector(r.input(1));
  const auto picked = [&](Value parameter) {
    if (!parameter) return parameter;
    if (table.block_size > 0) return gather(parameter, indices, axis);
    return table.axis == axis ? gather(parameter, indices) : parameter;
  };
  const Value rows =
      emit("DequantizeLinear", {gather(table.codes, indices, axis), picked(table.scales), picked(table.zero_points)},
           table.node.attributes());
  return reshape(rows, concat({shape_of(table.codes, 0, axis), shape_of(r.input(1)), shape_of(table.codes, axis + 1)}));
}

}  // namespace

TENON_OPS(pack) {
  // Before differentiation, so that the backward pass reads the codes too; and after it, for saved gradient graphs.
  for (const Stage stage : {Stage::recognize, Stage::simplify}) {
    pack.rewrite("product of quantized weights", "MatMul", stage, multiply_by_codes);
    pack.rewrite("lookup of quantized weights", "Gather", stage, gather_codes);
  }
  pack.rewrite("convolution of bytes", "ai.tenon.ChannelsLastConv", Stage::simplify, convolve_codes);
}

}  // namespace tenon
