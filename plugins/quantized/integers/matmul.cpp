// Products of 8-bit integers.
#include "plugins/common/derivatives.hpp"
#include "plugins/common/product_operands.hpp"
#include "plugins/common/quantization.hpp"
#include "plugins/quantized/integers/fused.hpp"

namespace tenon {
namespace {

/// Makes a vector of the left side's parameters, one for each row, broadcast against it.
Value per_row(Value x) { return x.has_rank() && x.rank() == 1 && x.dim(0) != 1 ? unsqueeze(x, {1}) : x; }

/// The two sides of a MatMulInteger less their zero points.
std::pair<Value, Value> centred_operands(const Node& node, DType dtype) {
  Value a = cast(node.input(0), dtype);
  Value b = cast(node.input(1), dtype);
  if (node.input(2)) a = a - cast(per_row(node.input(2)), dtype);
  if (node.input(3)) b = b - cast(node.input(3), dtype);
  return {a, b};
}

/// The kernel takes one zero point for A, and for B up to one for each column. Others go through a wider product.
Values widen_for_zero_points(Rule& r) {
  const auto is_flat = [](Value x) { return !x || (x.has_rank() && x.rank() <= 1); };
  if (is_flat(r.input(2)) && is_flat(r.input(3)) && (!r.input(2) || is_per_tensor(r.input(2)))) return {};
  const auto [a, b] = centred_operands(r, DType::int64);
  return cast(emit("MatMul", {a, b}), DType::int32);
}

// That of the same product in floats. The zero points count as fixed.
void integer_gradient(Gradient& g) {
  g.zero(2);
  g.zero(3);
  if (const Value b = g.input(1); b.constant() && b.rank() == 2) {
    const Value one = constant(DType::float32, {1, 1}, Floats{1});
    const Value zero_points = g.input(3) ? reshape(cast(g.input(3), DType::float32), ints({1, -1})) : Value();
    return g.set(0, emit("ai.tenon.DequantizeMatMul", {g.output_grad(0), b, one, zero_points}, {{"adjoint", 1}}));
  }
  const auto [a, b] = centred_operands(g, DType::float32);
  const Values found =
      gradients_of([](const Values& sides) { return emit("MatMul", sides); }, {a, b}, g.output_grad(0));
  g.set(0, found[0]);
  g.set(1, found[1]);
}

void integer_shape(Infer& c) {
  c.set(0, product_dims(c.input(0).dims(), c.input(1).dims()));
  expect_one_or(c.input(2), "a_zero_point", 1);
  expect_one_or(c.input(3), "b_zero_point", c.input(1).rank() == 1 ? 1 : c.input(1).dim(-1));
}

Run prepare_integer(Prepare& p) {
  const ProductBatch batch(p.input(0).shape(), p.input(1).shape());
  const ByteShape shape{.channels = batch.k, .n = batch.n};
  const auto packed = p.scratch<int32_t>(packed_size(shape));
  const auto scratch = p.scratch<uint8_t>(scratch_size(shape, batch.m) * thread_count());
  return [=](Call& call) {
    for (int64_t i = 0; i < batch.count(); ++i) {
      ByteWeights weights{.codes = Bytes(call.input(1)), .zero_points = call.input(3)};
      weights.codes.data += batch.pairs[i].b * batch.k * batch.n;
      pack_bytes(weights, shape, packed(call));
      ByteProduct product{.shape = shape,
                          .m = batch.m,
                          .a = Bytes(call.input(0)),
                          .a_zero_point = only_zero_point(call.input(2)),
                          .packed_b = packed(call),
                          .c = call.out<int32_t>(0) + i * batch.m * batch.n};
      product.a.data += batch.pairs[i].a * batch.m * batch.k;
      multiply(product, scratch(call));
    }
  };
}

ByteShape matrix_shape(const Shape& shape) {
  require(shape.size() == 2 && shape[0] >= 0 && shape[1] >= 0 && std::max(shape[0], shape[1]) <= INT32_MAX,
          "B has the shape ", shape, ", but a matrix is expected");
  return {.channels = shape[0], .n = shape[1]};
}

Values pack_constant_matrix(Rule& r) {
  const Value b = r.input(1);
  if (r.device() != "cpu" || !b.has_shape() || b.rank() != 2) return {};
  const Value packed = emit("ai.tenon.PackQuantized", {b, r.input(3)});
  return start_byte_fusion("ai.tenon.QuantizedMatMul", r, packed, {{"packed_shape", Ints{b.size(0), b.size(1)}}});
}

Values expand_linear(Rule& r) {
  const auto as_float = [&](int i) { return cast(r.input(i), DType::float32); };
  const Value sums = byte_types.contains(r.input(0).dtype()) && byte_types.contains(r.input(3).dtype())
                         ? emit("MatMulInteger", {r.input(0), r.input(3), r.input(2), r.input(5)})
                         : emit("MatMul", {as_float(0) - per_row(as_float(2)), as_float(3) - as_float(5)});
  const Value scaled = cast(sums, DType::float32) * (per_row(as_float(1)) * as_float(4) / per_row(as_float(6)));
  const Value one = scalar(DType::float32, 1);
  if (is_per_tensor(r.input(7))) return emit("QuantizeLinear", {scaled, one, as_scalar(r.input(7))});
  const auto quantize = [&](Value x, DType to) { return emit("QuantizeLinear", {x, one}, {{"output_dtype", to}}); };
  // Rounding comes first, since a tie would go the other way after an odd zero point.
  const DType dtype = r.input(7).dtype();
  const Value rounded = byte_types.contains(dtype) ? cast(quantize(scaled, DType::int16), DType::float32) : scaled;
  return quantize(rounded + per_row(as_float(7)), dtype);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("MatMulInteger", 10)
      .doc("The exact matrix product of 8-bit integers less their zero points.")
      .type("T1", byte_types)
      .type("T2", byte_types)
      .input("A", "T1")
      .input("B", "T2")
      .input("a_zero_point", "T1", param::optional)
      .input("b_zero_point", "T2", param::optional)
      .output("Y", DType::int32)
      .traits(trait::surrogate_gradient)
      .simplify(widen_for_zero_points)
      .shape(integer_shape)
      .gradient(integer_gradient)
      .kernel(byte_types, prepare_integer)
      .example("[5, 37] in 0..99, int8[37, 19] in -99..99, [] in 0..9");

  const TypeSet quantized =
      byte_types | DType::float8e4m3fn | DType::float8e4m3fnuz | DType::float8e5m2 | DType::float8e5m2fnuz;
  pack.op("QLinearMatMul", 10)
      .doc("The quantized matrix product of quantized matrices.")
      .traits(trait::surrogate_gradient)
      .type("T1", quantized)
      .type("T2", quantized)
      .type("T3", quantized)
      .type("TS", halves | DType::float32)
      .input("a", "T1")
      .input("a_scale", "TS", param::setting)
      .input("a_zero_point", "T1")
      .input("b", "T2")
      .input("b_scale", "TS", param::setting)
      .input("b_zero_point", "T2")
      .input("y_scale", "TS", param::setting)
      .input("y_zero_point", "T3")
      .output("y", "T3")
      .expansion(expand_linear);

  fused_byte_schema(pack, "QuantizedMatMul")
      .doc(
          "MatMulInteger with a packed B; or, with a scale, activation(scale A B + bias + residual), perhaps "
          "quantized.")
      .shape([](Infer& c) {
        infer_fused_type(c);
        const auto shape = c.attribute<Ints>("packed_shape");
        const ByteShape matrix = matrix_shape(shape);
        infer_fused_dims(c, matrix, product_dims(c.input(0).dims(), shape));
      })
      .kernel(byte_types,
              [](Prepare& p) { return prepare_fused_bytes(p, matrix_shape(p.attribute<Ints>("packed_shape"))); })
      .example(
          "(uint8[5, 9] x, int8[9, 19] w, float s) => (float[5, 19] y) { p = MatMulInteger(x, w)  "
          "f = Cast <to = 1> (p)  y = Mul(f, s) }");

  pack.op("ai.tenon", "PackQuantized", 1)
      .doc("Lays out the right side of an 8-bit product as this processor reads it fastest.")
      .type("T", byte_types)
      .input("B", "T")
      .input("b_zero_point", "T", param::optional)
      .output("packed", DType::int32)
      .shape([](Infer& c) {
        expect_one_or(c.input(1), "b_zero_point", c.dims(0, "B", 2)[1]);
        c.set(0, {packed_size(matrix_shape(c.input(0).shape()))});
      })
      .kernel(byte_types, [](Call& call) {
        const ByteWeights weights{.codes = Bytes(call.input(0)), .zero_points = call.input(1)};
        pack_bytes(weights, matrix_shape(call.input(0).shape()), call.out<int32_t>(0));
      });

  pack.rewrite("packed 8-bit weights", "MatMulInteger", Stage::fuse, pack_constant_matrix);
}

}  // namespace tenon
