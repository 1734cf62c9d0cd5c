// The one op that all products of floats and quantized weights become, and its packed form.
#include <algorithm>

#include "plugins/common/derivatives.hpp"
#include "plugins/common/product_operands.hpp"
#include "plugins/common/quantization.hpp"
#include "plugins/quantized/blocks/product.hpp"

namespace tenon {
namespace {

enum BlockInput { codes_input = 1, scales_input, zero_points_input };

constexpr const char* dequantize_op = "ai.tenon.DequantizeMatMul";

/// What the attributes and the type of B say of the weights.
struct CodeMatrix {
  CodeMatrix(const AttributeReader& node, TypeView b)
      : k_axis(node.attribute<bool>("transB") ? 1 : 0),
        bits(node.attribute_or("bits", bits_of(b.dtype()))),
        is_signed(signed_codes.contains(b.dtype())) {
    require(b.rank() == 2, "B has the shape ", b.dims(), ", but a matrix is expected");
    const bool can_share_bytes = b.dtype() == DType::uint8 && k_axis == 1 && (bits == 2 || bits == 4);
    require(bits == bits_of(b.dtype()) || can_share_bytes, "bits is ", bits, ", which does not suit a B of ", b.dtype(),
            " with transB = ", k_axis);
    per_byte = bits_of(b.dtype()) / bits;
    n = b.dim(1 - k_axis);
    k = node.has_attribute("K") ? Dim(node.attribute<int64_t>("K")) : b.dim(k_axis) * per_byte;
    const Dim room = b.dim(k_axis) * per_byte;
    require(!k.known() || (k.raw() >= 0 && (!room.known() || k.raw() <= room.raw())), "K is ", k,
            ", but B has the shape ", b.dims());
    block_size = node.attribute<int64_t>("block_size");
    require(block_size >= 0 && block_size <= INT32_MAX, "block_size is ", block_size, ", which is out of range");
  }

  /// The shape of all the scales.
  Dims parameter_dims() const {
    const Dim blocks = block_size == 0 ? 1 : (k + (block_size - 1)) / block_size;
    return k_axis == 1 ? Dims{n, blocks} : Dims{blocks, n};
  }

  int32_t shift() const { return is_signed ? 1 << (bits - 1) : 0; }

  int k_axis;
  int bits;
  bool is_signed;
  int per_byte = 1;
  Dim k;
  Dim n;
  int64_t block_size = 0;
};

std::optional<std::array<float, 16>> levels_of(const AttributeReader& node) {
  if (!node.has_attribute("levels")) return std::nullopt;
  const auto listed = node.attribute<Floats>("levels");
  std::array<float, 16> levels{};
  require(listed.size() == levels.size(), "levels has ", listed.size(), " numbers, but 16 are expected");
  std::copy(listed.begin(), listed.end(), levels.begin());
  return levels;
}

int32_t shared_zero_point(const AttributeReader& node) {
  const auto zero_point = node.attribute<int32_t>("zero_point");
  require(zero_point >= -128 && zero_point <= 255, "zero_point is ", zero_point, ", which is no code of 8 bits");
  return zero_point;
}

/// For a node whose inputs from `first` on are B, the scales and the zero points.
CodeMatrix check_weights(const Infer& c, int first) {
  const CodeMatrix weights(c, c.input(first));
  const Dims full = weights.parameter_dims();
  for (const int i : {first + 1, first + 2}) {
    if (!c.input(i)) continue;
    const char* name = i == first + 1 ? "scales" : "zero_points";
    const Dims dims = c.dims(i, name, 2);
    const auto fits = [&](int axis) { return !differs(dims[axis], 1) || !differs(dims[axis], full[axis]); };
    require(fits(0) && fits(1), name, " has the shape ", dims, ", but ", full, " is expected, or 1 for either size");
  }
  const bool has_zero_point = shared_zero_point(c) != 0;
  require(!has_zero_point || !c.input(first + 2), "zero_point and zero_points are both given");
  if (levels_of(c)) {
    require(weights.bits == 4 && !weights.is_signed && !has_zero_point && !c.input(first + 2),
            "levels needs unsigned codes of 4 bits, and no zero point");
  }
  return weights;
}

Dims block_product_dims(const Infer& c, Dim k, Dim n) {
  return product_dims(c.input(0).dims(), c.attribute<bool>("adjoint") ? Dims{n, k} : Dims{k, n});
}

BlockFormat source_format(const AttributeReader& node, TypeView b, bool has_zero_points) {
  const CodeMatrix weights(node, b);
  BlockFormat format{.k = weights.k.raw(), .n = weights.n.raw()};
  const int64_t whole = round_up(std::max<int64_t>(format.k, 1), block_granule);
  format.block_size = weights.block_size == 0 ? whole : std::min(weights.block_size, whole);
  require(format.block_size % block_granule == 0, "block_size is ", weights.block_size, ", but a multiple of ",
          block_granule, " is expected");
  format.bits = std::max(weights.bits, 4);
  format.zero_point = has_zero_points ? 1 << (weights.bits - 1) : shared_zero_point(node) + weights.shift();
  format.has_offsets = has_zero_points;
  format.levels = levels_of(node);
  return format;
}

/// Packs the inputs from `first` on.
void pack_weight_inputs(const Call& call, int first, const BlockFormat& format, int32_t* packed) {
  const TensorView b = call.input(first);
  const CodeMatrix weights(call, b);
  const auto oriented = [&]<class T>(const Matrix<T>& stored) {
    return weights.k_axis == 1 ? stored.transposed() : stored;
  };
  const auto parameters = [&](TensorView x) {
    if (!x) return Matrix<float>{};
    const Strides strides = broadcast_strides(x.shape(), x.shape());
    return oriented(Matrix<float>{x.data<float>(), strides[0], strides[1]});
  };
  pack_blocks({.codes = oriented(Matrix<uint8_t>{b.raw<uint8_t>(), b.size(1)}),
               .bits = weights.bits,
               .codes_per_byte = weights.per_byte,
               .high_first = call.attribute<bool>("high_first"),
               .code_shift = weights.shift(),
               .scales = parameters(call.input(first + 1)),
               .zero_points = parameters(call.input(first + 2))},
              format, packed);
}

BlockProduct plan_product(const Prepare& p, const BlockFormat& format) {
  const Shape a = p.input(0).shape();
  return {.format = format,
          .m = a.product(0, a.size() - 1),
          .adjoint = p.attribute<bool>("adjoint"),
          .int8_activations = p.attribute<bool>("int8_activations")};
}

Run prepare_unpacked(Prepare& p) {
  const BlockProduct plan = plan_product(p, source_format(p, p.input(codes_input), !!p.input(zero_points_input)));
  const auto packed = p.scratch<int32_t>(plan.format.size());
  const auto scratch = p.scratch<float>(scratch_size(plan) * thread_count());
  return [=](Call& call) {
    pack_weight_inputs(call, codes_input, plan.format, packed(call));
    BlockProduct product = plan;
    product.a = call.in<float>(0);
    product.packed = packed(call);
    product.c = call.out<float>(0);
    multiply(product, scratch(call));
  };
}

bool has_whole_granules(const Node& node) { return node.attribute<int64_t>("block_size") % block_granule == 0; }

/// The op in standard ones, on these inputs.
Value dequantize_and_multiply(const Node& node, const Values& inputs) {
  const DType dtype = halves.contains(inputs[0].dtype()) ? DType::float32 : inputs[0].dtype();
  const CodeMatrix weights(node, inputs[codes_input]);
  Value codes = inputs[codes_input];
  if (weights.per_byte > 1) codes = unpack_codes(codes, weights.bits, node.attribute<bool>("high_first"));
  if (node.has_attribute("K")) codes = slice(codes, weights.k_axis, 0, weights.k.raw());
  const auto repeated = [&](Value parameter) {
    parameter = cast(parameter, dtype);
    if (weights.block_size == 0) return parameter;
    const Value blocks = iota(axis_size(codes, weights.k_axis)) / ints({weights.block_size});
    return gather(parameter, emit("Min", {blocks, axis_size(parameter, weights.k_axis) - 1}), weights.k_axis);
  };
  Value levels = cast(codes, dtype);
  if (levels_of(node))
    levels = gather(constant(dtype, {16}, node.attribute<Floats>("levels")), cast(codes, DType::int32));
  if (std::ssize(inputs) > zero_points_input && inputs[zero_points_input])
    levels = levels - repeated(inputs[zero_points_input]);
  if (shared_zero_point(node) != 0) levels = levels - shared_zero_point(node);
  Value matrix = levels * repeated(inputs[scales_input]);
  if ((weights.k_axis == 1) != node.attribute<bool>("adjoint")) matrix = transpose(matrix, {1, 0});
  return cast(emit("MatMul", {cast(inputs[0], dtype), matrix}), inputs[0].dtype());
}

Values expand_dequantize_matmul(Rule& r) { return dequantize_and_multiply(r, r.inputs()); }

// The gradient is not rounded to 8 bits, whatever the activations are.
void dequantize_matmul_gradient(Gradient& g) {
  if (g.needs(scales_input) || g.needs(zero_points_input))
    return differentiate_as(g, [&](const Values& inputs) { return dequantize_and_multiply(g, inputs); });
  Values inputs = g.inputs();
  inputs[0] = g.output_grad(0);
  Attributes attributes = g.attributes({"adjoint", "int8_activations"});
  attributes.emplace_back("adjoint", !g.attribute<bool>("adjoint"));
  g.set(0, emit(dequantize_op, inputs, attributes));
}

BlockFormat packed_format(const AttributeReader& node) {
  const auto shape = node.attribute<Ints>("packed_shape");
  require(shape.size() == 2 && shape[0] >= 0 && shape[1] >= 0 && std::max(shape[0], shape[1]) <= INT32_MAX,
          "packed_shape is ", shape, ", but a matrix's is expected");
  const BlockFormat format{.k = shape[0],
                           .n = shape[1],
                           .block_size = node.attribute<int32_t>("block_size"),
                           .bits = node.attribute<int>("bits"),
                           .zero_point = node.attribute<int16_t>("zero_point"),
                           .has_offsets = node.attribute<bool>("has_offsets"),
                           .levels = levels_of(node)};
  require(format.block_size > 0 && format.block_size % block_granule == 0 && (format.bits == 4 || format.bits == 8),
          "no weights are packed in blocks of ", format.block_size, " codes of ", format.bits, " bits");
  return format;
}

Run prepare_packed_blocks(Prepare& p) {
  BlockProduct plan = plan_product(p, packed_format(p));
  plan.activation = prepare_epilogue(p);
  const auto scratch = p.scratch<float>(scratch_size(plan) * thread_count());
  return [=](Call& call) {
    BlockProduct product = plan;
    product.a = call.in<float>(0);
    product.packed = call.in<int32_t>(1);
    product.bias = call.in<float>(bias_input);
    product.residual = call.in<float>(residual_input);
    product.c = call.out<float>(0);
    multiply(product, scratch(call));
  };
}

Values pack_constant_blocks(Rule& r) {
  const Value b = r.input(codes_input);
  if (r.device() != "cpu" || r.input(0).dtype() != DType::float32 || !b.has_shape()) return {};
  const Value zero_points = r.input(zero_points_input);
  const BlockFormat format = source_format(r, b, !!zero_points);
  const bool adjoint = r.attribute<bool>("adjoint");
  const auto activations = r.option<std::string_view>("activations");
  const bool rounds = activations == "auto" ? r.attribute<bool>("int8_activations") : activations == "int8";
  Attributes attributes{
      {"packed_shape", Ints{format.k, format.n}}, {"block_size", format.block_size},   {"bits", format.bits},
      {"zero_point", format.zero_point},          {"has_offsets", format.has_offsets}, {"adjoint", adjoint},
      {"int8_activations", rounds && !adjoint}};
  if (format.levels) attributes.emplace_back("levels", r.attribute<Floats>("levels"));
  const Value packed = emit("ai.tenon.PackBlocks", {b, r.input(scales_input), zero_points},
                            r.attributes({"adjoint", "int8_activations"}));
  return emit("ai.tenon.PackedDequantizeMatMul", {r.input(0), packed}, attributes);
}

Op with_weights(const Op& op) {
  return op.input("B", weight_codes, param::setting)
      .input("scales", "T", param::setting)
      .input("zero_points", "T", param::optional | param::setting)
      .attribute("transB", 0)
      .optional<int64_t>("bits")
      .attribute("high_first", 0)
      .optional<int64_t>("K")
      .attribute("block_size", 0)
      .attribute("zero_point", 0)
      .optional<Floats>("levels");
}

}  // namespace

TENON_OPS(pack) {
  pack.option({"activations", "auto"}, {"auto", "float32", "int8"});

  with_weights(pack.op("ai.tenon", "DequantizeMatMul", 1).type("T", floats).input("A", "T"))
      .doc(
          "A times the weights (B - zero point) scales, or with adjoint their transpose. B is [K, N], or with transB "
          "[N, K] and then perhaps several codes of `bits` to a byte. Each block along K has a scale.")
      .output("Y", "T")
      .attribute("adjoint", 0)
      .attribute("int8_activations", 0)

      .shape([](Infer& c) {
        const CodeMatrix weights = check_weights(c, codes_input);
        c.set(0, block_product_dims(c, weights.k, weights.n));
      })
      .gradient(dequantize_matmul_gradient)
      .expansion(expand_dequantize_matmul)
      .kernel(DType::float32, prepare_unpacked, only_if(has_whole_granules))
      .example("[3, 40], int8[40, 37] in -99..99, [3, 37] in 0.001..0.01 <block_size = 16>")
      .example("[15, 32], uint8[37, 16] in 0..255, [37, 1], [37, 1] in 0..15 <transB = 1, bits = 4>");

  with_weights(pack.op("ai.tenon", "PackBlocks", 1).type("T", DType::float32))
      .doc("Lays out the weights of a DequantizeMatMul as this processor reads them fastest.")
      .output("packed", DType::int32)
      .shape([](Infer& c) {
        check_weights(c, 0);
        c.set(0, {c.input(0).has_shape() ? source_format(c, c.input(0), !!c.input(2)).size() : Dim()});
      })
      .kernel(DType::float32,
              [](Call& call) {
                pack_weight_inputs(call, 0, source_format(call, call.input(0), !!call.input(2)), call.out<int32_t>(0));
              })
      .example("int8[40, 37] in -99..99, [3, 37] <block_size = 16>");

  with_epilogue(pack.op("ai.tenon", "PackedDequantizeMatMul", 1).input("A", DType::float32).input("B", DType::int32))
      .doc("activation(DequantizeMatMul + bias + residual), with weights from PackBlocks.")
      .output("Y", DType::float32)
      .required<Ints>("packed_shape")
      .required<int64_t>("block_size")
      .required<int64_t>("bits")
      .attribute("zero_point", 0)
      .attribute("has_offsets", 0)
      .optional<Floats>("levels")
      .attribute("adjoint", 0)
      .attribute("int8_activations", 0)
      .shape([](Infer& c) {
        const BlockFormat format = packed_format(c);
        c.expect(1, "the packed B", {format.size()});
        set_product_dims(c, block_product_dims(c, format.k, format.n));
      })
      .kernel(DType::float32, prepare_packed_blocks);

  pack.rewrite("float weights for a device", dequantize_op, Stage::recognize,
               [](Rule& r) { return r.device() == "cpu" ? Values() : expand_dequantize_matmul(r); });
  pack.rewrite("packed quantized weights", dequantize_op, Stage::fuse, pack_constant_blocks);
}

}  // namespace tenon
