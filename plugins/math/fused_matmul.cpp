// The float32 product that optimized graphs run, and the rewrites that fold transposes, factors and packing into it.
#include <cmath>

#include "plugins/math/batched_product.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr const char* fused_op = "ai.tenon.FusedMatMul";
constexpr const char* transpose_flags[] = {"transA", "transB"};
/// A constant with up to this many columns is stored transposed, for dot products, since a panel would be mostly
/// padding.
constexpr int64_t max_unpacked_columns = 2;

/// The dims of operand 0 or 1, as it enters the product.
Dims operand_dims(const Signature& s, int side) {
  if (side == 1 && s.has_attribute("packed_shape")) return s.attribute<Ints>("packed_shape");
  Dims dims = s.input(side).dims();
  if (s.attribute<bool>(transpose_flags[side])) std::swap(dims[-1], dims[-2]);
  return dims;
}

void fused_shape(Infer& c) {
  if (c.has_attribute("packed_shape")) {
    const Dims dims = operand_dims(c, 1);
    require(dims.size() == 2 && dims[0].raw() >= 0 && dims[1].raw() >= 0, "packed_shape is ", dims,
            ", but a matrix's is expected");
    c.expect(1, "the packed B", {dims[0] * packed_size(1, dims[1].raw())});
  }
  set_product_dims(c, product_dims(operand_dims(c, 0), operand_dims(c, 1)));
}

Run prepare_fused(Prepare& p) {
  const bool transpose_a = p.attribute<bool>("transA");
  const ProductBatch batch(known_sizes(operand_dims(p, 0)), known_sizes(operand_dims(p, 1)), !transpose_a);
  Product<float> plan{.m = batch.m, .n = batch.n, .k = batch.k, .c_stride = batch.n};
  plan.a = transpose_a ? Matrix<float>{nullptr, 1, batch.m} : Matrix<float>{nullptr, batch.k};
  plan.b = p.attribute<bool>("transB") || batch.n == 1 ? Matrix<float>{nullptr, 1, batch.k}
                                                       : Matrix<float>{nullptr, batch.n};
  if (p.has_attribute("packed_shape")) plan.b = Matrix<float>::from_packed(nullptr);
  const DType stored = p.input(1).dtype();
  plan.packing = stored == DType::float16    ? Packing::float16
                 : stored == DType::bfloat16 ? Packing::bfloat16
                                             : Packing::whole;
  require(stored == DType::float32 || (plan.b.packed && !p.attribute<bool>("bf16")), "a B of ", stored,
          " must be packed, and cannot be rounded");
  plan.alpha = p.attribute<float>("alpha");
  plan.bf16 = p.attribute<bool>("bf16");
  plan.activation = prepare_epilogue(p);
  if (p.input(bias_input)) same(p.input(bias_input).count(), batch.n, "the bias's size and the columns");
  return [batch, plan](Call& call) {
    Product<float> product = plan;
    product.a.data = call.in<float>(0);
    product.b.data = reinterpret_cast<const float*>(call.input(1).raw());
    product.bias = call.in<float>(bias_input);
    product.residual = call.in<float>(residual_input);
    product.c = call.out<float>(0);
    multiply_batch(batch, product);
  };
}

Run prepare_pack(Prepare& p) {
  const bool transposed = p.attribute<bool>("transposed");
  const int64_t k = p.input(0).size(transposed ? 1 : 0);
  const int64_t n = p.input(0).size(transposed ? 0 : 1);
  const bool bf16 = p.attribute<bool>("bf16");
  const int64_t row_stride = transposed ? 1 : n;
  const int64_t column_stride = transposed ? k : 1;
  return [=](Call& call) {
    if (call.input(0).dtype() == DType::float32) {
      return pack_matrix({call.in<float>(0), row_stride, column_stride}, k, n, call.out<float>(0), bf16);
    }
    const Matrix<uint16_t> bits{reinterpret_cast<const uint16_t*>(call.input(0).raw()), row_stride, column_stride};
    pack_matrix(bits, k, n, reinterpret_cast<uint16_t*>(call.output(0).raw()));
  };
}

/// What a Transpose of only the last two axes was applied to, if x is the result of one.
Value untransposed(Value x) {
  const Node node = x.producer("Transpose");
  if (!node || !x.has_rank() || x.rank() < 2) return {};
  const bool swaps =
      node.has_attribute("perm") ? node.attribute<Ints>("perm") == matrix_transposition(x.rank()) : x.rank() == 2;
  return swaps ? node.input(0) : Value();
}

// With a vector on the right, the result's last axis would not be the columns.
Values start_fusion(Rule& r) {
  const Value b = r.input(1);
  if (r.device() != "cpu" || b.dtype() != DType::float32 || !b.has_rank() || b.rank() < 2) return {};
  return emit(fused_op, r.inputs(), {{"bf16", r.allows_bf16()}});
}

/// A weight of 16 bits stays so, which halves the memory that it takes and that each product reads.
Values keep_narrow_weight(Rule& r) {
  if (r.device() != "cpu" || r.input(1).dtype() != DType::float32 || r.allows_bf16()) return {};
  Value b = r.input(1);
  bool transposed = false;
  for (; untransposed(b); b = untransposed(b)) transposed = !transposed;
  const Node cast = b.producer("Cast");
  const Value weight = cast ? cast.input(0) : Value();
  if (!weight || !weight.constant() || !halves.contains(weight.dtype()) || weight.rank() != 2) return {};
  if (weight.size(transposed ? 0 : 1) <= max_unpacked_columns) return {};
  return emit(fused_op, {r.input(0), weight}, {{"transB", transposed}});
}

Values absorb_transposed_operand(Rule& r) {
  for (int side = 0; side < 2; ++side) {
    const Value original = untransposed(r.input(side));
    if (!original) continue;
    Values inputs = r.inputs();
    inputs[side] = original;
    Attributes attributes = r.attributes({transpose_flags[side]});
    attributes.emplace_back(transpose_flags[side], !r.attribute<bool>(transpose_flags[side]));
    return emit(fused_op, inputs, attributes);
  }
  return {};
}

/// The fused product without an epilogue that gives y, if nothing else reads y.
Node bare_product(Value y) {
  const Node node = y.producer(fused_op);
  const bool bare = node && !node.input(bias_input) && !node.input(residual_input) &&
                    node.attribute<std::string_view>("activation") == "none" && !node.has_attribute("packed_shape");
  return bare && y.used_once() ? node : Node();
}

// (A B)' = B' A'. A constant is better left on the right, where it is packed.
Values absorb_transposed_result(Rule& r) {
  const Node product = untransposed(r.output(0)) ? bare_product(r.input(0)) : Node();
  if (!product || product.input(0).rank() < 2 || product.input(1).rank() != product.input(0).rank() ||
      product.input(1).constant()) {
    return {};
  }
  return emit(fused_op, {product.input(1), product.input(0)},
              {{"transA", !product.attribute<bool>("transB")},
               {"transB", !product.attribute<bool>("transA")},
               {"alpha", product.attribute<double>("alpha")},
               {"bf16", product.attribute<bool>("bf16")}});
}

Values absorb_factor(Rule& r) {
  const bool divides = r.is("Div");
  for (int side = 0; side < (divides ? 1 : 2); ++side) {
    const Node product = bare_product(r.input(side));
    const std::optional<double> number = scalar_beside(r.input(1 - side), r.input(side));
    if (!product || !number) continue;
    const double alpha = product.attribute<double>("alpha") * (divides ? 1 / *number : *number);
    if (!std::isnormal(static_cast<float>(alpha))) continue;
    Attributes attributes = product.attributes({"alpha"});
    attributes.emplace_back("alpha", alpha);
    return emit(fused_op, product.inputs(), attributes);
  }
  return {};
}

// Weights that are being trained change every step, and are packed on the fly.
Values pack_constant(Rule& r) {
  const Value b = r.input(1);
  if (!b.constant() || b.rank() != 2 || r.has_attribute("packed_shape")) return {};
  const bool transposed = r.attribute<bool>("transB");
  const Ints shape = {b.size(transposed ? 1 : 0), b.size(transposed ? 0 : 1)};
  Values inputs = r.inputs();
  Attributes attributes = r.attributes({"transB"});
  if (shape[1] > max_unpacked_columns) {
    inputs[1] = emit("ai.tenon.PackMatrix", {b}, {{"transposed", transposed}, {"bf16", r.attribute<bool>("bf16")}});
    attributes.emplace_back("packed_shape", shape);
  } else {
    if (transposed) return {};
    inputs[1] = transpose(b, {1, 0});
    attributes.emplace_back("transB", 1);
  }
  return emit(fused_op, inputs, attributes);
}

}  // namespace

TENON_OPS(pack) {
  with_epilogue(pack.op("ai.tenon", "FusedMatMul", 1).input("A", DType::float32).input("B", halves | DType::float32))
      .doc("activation(alpha A B + bias + residual), where A and B may be transposed and B may be packed.")
      .output("Y", DType::float32)
      .attribute("alpha", 1.0F)
      .attribute("transA", 0)
      .attribute("transB", 0)
      .attribute("bf16", 0)
      .optional<Ints>("packed_shape")
      .shape(fused_shape)
      .kernel(DType::float32, prepare_fused)
      .example(
          "(float[5, 9] x, float[9, 19] w, float[19] b) => (float[5, 19] y) { p = MatMul(x, w)  "
          "s = Add(p, b)  y = Relu(s) }")
      .example(
          "(float[5, 9] x, float[9, 19] w) => (float[5, 19] y) <float k = {3}> { p = MatMul(x, w)  "
          "s = Mul(p, k)  y = Gelu(s) }");

  pack.op("ai.tenon", "PackMatrix", 1)
      .doc("Lays out the right side of a product as this processor reads it fastest.")
      .input("B", "T")
      .output("packed", "T")
      .type("T", halves | DType::float32)
      .attribute("transposed", 0)
      .attribute("bf16", 0)
      .shape([](Infer& c) {
        const Dims dims = c.dims(0, "B", 2);
        const int rows = c.attribute<bool>("transposed") ? 1 : 0;
        c.set(0, {dims[rows] * packed_size(1, c.input(0).size(1 - rows))});
      })
      .kernel(halves | DType::float32, prepare_pack);

  // After every simplification, and just before the weight would be widened.
  const auto before_fusing = static_cast<Stage>(TENON_STAGE_FUSE - 1);
  pack.rewrite("narrow weights", "MatMul", before_fusing, keep_narrow_weight);
  pack.rewrite("fused product", "MatMul", Stage::fuse, start_fusion);
  pack.rewrite("transposed operand", fused_op, Stage::fuse, absorb_transposed_operand);
  pack.rewrite("transposed product", "Transpose", Stage::fuse, absorb_transposed_result);
  pack.rewrite("factor into product", "Mul", Stage::fuse, absorb_factor);
  pack.rewrite("divisor into product", "Div", Stage::fuse, absorb_factor);
  pack.rewrite("packed weights", fused_op, Stage::layout, pack_constant);
}

}  // namespace tenon
