// Products and lookups whose weights are quantized in blocks.
#include <array>
#include <bit>
#include <numeric>

#include "plugins/microsoft/schema.hpp"

namespace tenon {
namespace {

/// The levels of MatMulBnb4's codes. FP4 has a sign bit above these eight, in twelfths.
constexpr std::array<double, 8> fp4_twelfths = {0, 0.0625, 8, 12, 4, 6, 2, 3};
/// NF4 has the quantiles of a normal distribution, from the QLoRA paper.
constexpr std::array<float, 16> nf4_levels = {
    -1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
    0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};

int64_t power_of_two_block(const Rule& r) {
  const auto size = r.attribute<int32_t>("block_size");
  require(size >= 16 && std::has_single_bit(static_cast<uint32_t>(size)), "block_size is ", size,
          ", but must be a power of two, and at least 16");
  return size;
}

int code_bits(const Rule& r) {
  const auto bits = r.attribute<int>("bits");
  require(bits == 2 || bits == 4 || bits == 8, "bits is ", bits, ", but must be 2, 4 or 8");
  return bits;
}

/// As a matrix. Older files have a vector of the same elements.
Value as_rows(Value x, std::string_view name, const Dims& dims) {
  expect_dims(x, name, x.has_rank() && x.rank() == 1 ? Dims{dims.product()} : dims);
  return reshape(x, ints({dims[0].raw(), dims.product(1).raw()}));
}

Values matmul_nbits(Rule& r) {
  const int64_t k = positive_attribute(r, "K");
  const int64_t n = positive_attribute(r, "N");
  const int bits = code_bits(r);
  const int64_t block_size = power_of_two_block(r);
  const int64_t blocks = ceil_div(k, block_size);
  require(r.attribute<int64_t>("weight_prepacked") == 0,
          "weight_prepacked names the layout of one GPU's kernels; quantize without it");
  const Value a = widened(r.input(0));
  require(!differs(dim_of(a, -1), k), "A has ", dim_of(a, -1), " columns, but K is ", k);
  expect_dims(r.input(5), "bias", {n});
  const auto finish = [&](Value y) { return cast(plus(y, r.input(5)), r.input(0).dtype()); };
  // An empty B stands for a projection that is left out.
  if (r.input(1).has_shape() && r.input(1).count() == 0)
    return finish(expand(scalar(a.dtype(), 0), concat({shape_of(a, 0, -1), ints({n})})));

  const Value codes = as_rows(r.input(1), "B", {n, blocks, block_size * bits / 8});
  Value scales = cast(as_rows(r.input(2), "scales", {n, blocks}), a.dtype());
  Value zero_points = r.input(3);
  if (zero_points && zero_points.dtype() == DType::uint8) {
    zero_points =
        slice(unpack_codes(as_rows(zero_points, "zero_points", {n, ceil_div(blocks * bits, 8)}), bits), 1, 0, blocks);
  }
  if (zero_points) zero_points = cast(as_rows(zero_points, "zero_points", {n, blocks}), a.dtype());
  // g_idx gives each row of the weights a block of its choice.
  const Value chosen_blocks = r.input(4) ? slice(r.input(4), 0, 0, k) : Value();
  if (chosen_blocks) {
    expect_dims(chosen_blocks, "g_idx", {k});
    scales = gather(scales, chosen_blocks, 1);
    if (zero_points) zero_points = gather(zero_points, chosen_blocks, 1);
  }
  return finish(emit("ai.tenon.DequantizeMatMul", {a, codes, scales, zero_points},
                     {{"transB", 1},
                      {"bits", bits},
                      {"K", k},
                      {"block_size", chosen_blocks ? 1 : block_size},
                      {"zero_point", zero_points ? 0 : 1 << (bits - 1)},
                      {"int8_activations", r.attribute<int64_t>("accuracy_level") == 4}}));
}

Floats bnb4_levels(const Rule& r) {
  if (r.attribute<bool>("quant_type")) return {nf4_levels.begin(), nf4_levels.end()};
  Floats levels;
  for (const double sign : {1, -1}) {
    for (const double size : fp4_twelfths) levels.push_back(static_cast<float>(sign * size / 12));
  }
  return levels;
}

/// The blocks run through the whole [N, K] matrix, so they are cut into pieces that no row's end divides.
Values matmul_bnb4(Rule& r) {
  const int64_t k = positive_attribute(r, "K");
  const int64_t n = positive_attribute(r, "N");
  const int64_t block_size = power_of_two_block(r);
  const Value a = widened(r.input(0));
  const auto flat = [&](int i, const char* name, int64_t count) {
    const Value x = r.input(i);
    require(!x.has_rank() || !differs(x.dims().product(), count), name, " has the shape ", x.dims(), ", but ", count,
            " elements are expected");
    return reshape(x, ints({count}));
  };
  Value codes = flat(1, "B", ceil_div(n * k, 2));
  Value scales = cast(flat(2, "absmax", ceil_div(n * k, block_size)), a.dtype());
  const int64_t piece = std::gcd(k, block_size);
  if (piece < block_size) scales = gather(scales, iota(ints({n * k / piece})) / ints({block_size / piece}));
  scales = reshape(scales, ints({n, k / piece}));
  const bool adjoint = !r.attribute<bool>("transB");
  if (k % 2 != 0) {
    codes = reshape(slice(unpack_codes(codes, 4, true), 0, 0, n * k), ints({n, k}));
    const Value weights = gather(constant(a.dtype(), {16}, bnb4_levels(r)), cast(codes, DType::int32)) * scales;
    return cast(emit("MatMul", {a, adjoint ? weights : transpose(weights, {1, 0})}), r.input(0).dtype());
  }
  const Value y = emit("ai.tenon.DequantizeMatMul", {a, reshape(codes, ints({n, k / 2})), scales},
                       {{"transB", 1},
                        {"bits", 4},
                        {"high_first", 1},
                        {"block_size", piece},
                        {"levels", bnb4_levels(r)},
                        {"adjoint", adjoint}});
  return cast(y, r.input(0).dtype());
}

/// Only the slices that are asked for are unpacked and scaled.
Values gather_block_quantized(Rule& r) {
  const Value data = r.input(0);
  const int gather_axis = normalize_axis(r.attribute<int64_t>("gather_axis"), data.rank());
  const int block_axis = normalize_axis(r.attribute<int64_t>("quantize_axis"), data.rank());
  const bool is_float = small_floats.contains(data.dtype());
  const bool is_packed = data.dtype() == DType::uint8;
  const int bits = is_packed ? code_bits(r) : 8;
  const int64_t block_size = is_float && r.attribute<int64_t>("block_size") == 0 ? INT32_MAX : power_of_two_block(r);
  require(bits == 8 || gather_axis < data.rank() - 1, "gather_axis is the axis along which the codes are packed");
  require(!is_float || !r.input(3), "data of ", data.dtype(), " has no zero_points");

  Dims blocks = data.dims();
  blocks[-1] = blocks[-1] * (8 / bits);
  blocks[block_axis] = (blocks[block_axis] + (block_size - 1)) / block_size;
  const Value scales = r.input(2);
  for (int axis = 0; is_float && axis < std::min(scales.rank(), blocks.size()); ++axis) {
    if (axis != block_axis && scales.dim(axis) == 1) blocks[axis] = 1;
  }
  expect_dims(scales, "scales", blocks);
  blocks[-1] = (blocks[-1] * bits + 7) / 8;
  expect_dims(r.input(3), "zero_points", blocks);

  const Value size = axis_size(data, gather_axis);
  const Value given = as_vector(cast(r.input(1), DType::int64));
  const Value exists = emit("And", {given >= -size, given < size});
  const Value indices = where(exists, where(given < 0, given + size, given), 0);
  const Value codes = unpack_codes(gather(data, indices, gather_axis), bits);
  const DType dtype = halves.contains(scales.dtype()) ? DType::float32 : scales.dtype();
  const auto spread = [&](Value parameter, int parameter_bits) {
    const Value rows = gather_axis == block_axis ? indices / ints({block_size}) : indices;
    if (!(parameter.dim(gather_axis) == 1)) parameter = gather(parameter, rows, gather_axis);
    parameter = cast(unpack_codes(parameter, parameter_bits), dtype);
    if (parameter_bits < 8) parameter = slice(parameter, -1, ints({0}), axis_size(scales, -1));
    if (gather_axis == block_axis) return parameter;
    return gather(parameter, iota(axis_size(codes, block_axis)) / ints({block_size}), block_axis);
  };
  Value levels = cast(codes, dtype);
  if (r.input(3)) levels = levels - spread(r.input(3), bits);
  if (!r.input(3) && is_packed) levels = levels - (1 << (bits - 1));
  const Value slices = where(along_axis(exists, data.rank() - 1 - gather_axis), levels * spread(scales, 8), 0);
  const Value shape = concat({shape_of(codes, 0, gather_axis), shape_of(r.input(1)), shape_of(codes, gather_axis + 1)});
  return reshape(cast(slices, scales.dtype()), shape);
}

Op block_product_schema(const Pack& pack, const char* name, const char* doc) {
  return microsoft_op(pack, name, doc)
      .type("T", floats)
      .input("A", "T")
      .input("B", DType::uint8)
      .output("Y", "T")
      .required<int64_t>("K")
      .required<int64_t>("N")
      .required<int64_t>("block_size");
}

}  // namespace

TENON_OPS(pack) {
  block_product_schema(pack, "MatMulNBits",
                       "A times weights of 2, 4 or 8 bits that have a scale for each block along K.")
      .input("scales", "T", param::setting)
      .input("zero_points", floats | DType::uint8, param::optional | param::setting)
      .input("g_idx", DType::int32, param::optional)
      .input("bias", "T", param::optional)
      .attribute("bits", 4)
      .attribute("accuracy_level", 0)
      .attribute("weight_prepacked", 0)
      .expansion(matmul_nbits)
      .example("[3, 40], uint8[19, 3, 8] in 0..255, [19, 3] <K = 40, N = 19, block_size = 16>");

  block_product_schema(pack, "MatMulBnb4", "A times weights in FP4 or NF4 that have a scale for each block.")
      .input("absmax", "T", param::setting)
      .required<int64_t>("quant_type")
      .attribute("transB", 1)
      .attribute("training_mode", 0)
      .expansion(matmul_bnb4)
      .example("[3, 32], uint8[304] in 0..255, [38] <K = 32, N = 19, block_size = 16, quant_type = 1>");

  microsoft_op(pack, "GatherBlockQuantized",
               "Gather from data that is quantized in blocks. An index out of range gives zeros.")
      .type("T1", DType::uint8 | DType::int4 | DType::uint4 | DType::float4e2m1 | DType::float8e4m3fn |
                      DType::float8e4m3fnuz | DType::float8e5m2 | DType::float8e5m2fnuz)
      .type("T2", floats)
      .input("data", "T1")
      .input("indices", index_types)
      .input("scales", "T2", param::setting)
      .input("zero_points", "T1", param::optional)
      .output("output", "T2")
      .attribute("bits", 4)
      .attribute("block_size", 128)
      .attribute("gather_axis", 0)
      .attribute("quantize_axis", 1)
      .expansion(gather_block_quantized)
      .example("uint8[5, 16] in 0..255, int64[3] in 0..4, float32[5, 2] <block_size = 16>");
}

}  // namespace tenon
