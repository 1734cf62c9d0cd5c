// Products of 8-bit integers.
#include "plugins/common/derivatives.hpp"
#include "plugins/math/batched_product.hpp"
#include "plugins/math/byte_product.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr TypeSet byte_types = DType::int8 | DType::uint8;
constexpr const char* packed_op = "ai.tenon.QuantizedMatMul";
constexpr int zero_point_input = 4;
constexpr int scale_input = 5;

Bytes bytes_of(TensorView x) { return x ? Bytes{x.raw<uint8_t>(), x.dtype() == DType::int8} : Bytes{}; }
int32_t zero_point_of(TensorView x) { return x ? bytes_of(x)[0] : 0; }

void expect_one_or(TypeView x, const char* name, Dim count) {
  if (!x || !x.has_rank()) return;
  const Dim found = x.dims().product();
  require(!differs(found, 1) || !differs(found, count), name, " has the shape ", x.dims(),
          ", but one element is expected", count == 1 ? "" : ", or one for each column");
}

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
  const auto is_single = [](Value x) { return !x || (x.has_rank() && x.rank() <= 1 && x.dims().product() == 1); };
  const auto is_flat = [](Value x) { return !x || (x.has_rank() && x.rank() <= 1); };
  if (is_single(r.input(2)) && is_flat(r.input(3))) return {};
  const auto [a, b] = centred_operands(r, DType::int64);
  return cast(emit("MatMul", {a, b}), DType::int32);
}

// That of the same product in floats. The zero points count as fixed.
void integer_gradient(Gradient& g) {
  const auto [a, b] = centred_operands(g, DType::float32);
  const Values found =
      gradients_of([](const Values& sides) { return emit("MatMul", sides); }, {a, b}, g.output_grad(0));
  g.set(0, found[0]);
  g.set(1, found[1]);
  g.zero(2);
  g.zero(3);
}

void integer_shape(Infer& c) {
  c.set(0, product_dims(c.input(0).dims(), c.input(1).dims()));
  expect_one_or(c.input(2), "a_zero_point", 1);
  expect_one_or(c.input(3), "b_zero_point", c.input(1).rank() == 1 ? 1 : c.input(1).dim(-1));
}

void pack_input(TensorView b, int64_t matrix, int64_t k, int64_t n, TensorView zero_points, int32_t* packed) {
  Bytes from = bytes_of(b);
  from.data += matrix * k * n;
  pack_bytes(from, k, n, bytes_of(zero_points), zero_points ? zero_points.count() : 0, packed);
}

Run prepare_integer(Prepare& p) {
  const ProductBatch batch(p.input(0).shape(), p.input(1).shape());
  const auto packed = p.scratch<int32_t>(packed_bytes_size(batch.k, batch.n));
  const auto scratch = p.scratch<int32_t>(byte_product_scratch(batch.m, batch.k) * thread_count());
  return [=](Call& call) {
    for (int64_t i = 0; i < batch.count(); ++i) {
      pack_input(call.input(1), batch.pairs[i].b, batch.k, batch.n, call.input(3), packed(call));
      ByteProduct product{batch.m,     batch.n, batch.k, bytes_of(call.input(0)), zero_point_of(call.input(2)),
                          packed(call)};
      product.a.data += batch.pairs[i].a * batch.m * batch.k;
      product.c = call.out<int32_t>(0) + i * batch.m * batch.n;
      multiply(product, scratch(call));
    }
  };
}

void packed_shape(Infer& c) {
  const auto shape = c.attribute<Ints>("packed_shape");
  const bool scaled = static_cast<bool>(c.input(scale_input));
  c.set_dtype(0, scaled ? DType::float32 : DType::int32);
  require(shape.size() == 2 && shape[0] >= 0 && shape[1] >= 0, "packed_shape is ", shape,
          ", but a matrix's is expected");
  require(scaled || (!c.input(bias_input) && !c.input(residual_input) &&
                     c.attribute<std::string_view>("activation") == "none"),
          "a bias, a residual or an activation needs a scale");
  c.expect(1, "the packed B", {packed_bytes_size(shape[0], shape[1])});
  expect_one_or(c.input(zero_point_input), "a_zero_point", 1);
  expect_one_or(c.input(scale_input), "scale", shape[1]);
  set_product_dims(c, product_dims(c.input(0).dims(), shape));
}

Run prepare_packed(Prepare& p) {
  const ProductBatch batch(p.input(0).shape(), p.attribute<Ints>("packed_shape"));
  const auto scratch = p.scratch<int32_t>(byte_product_scratch(batch.m, batch.k) * thread_count());
  return [batch, scratch, activation = prepare_epilogue(p)](Call& call) {
    const TensorView scale = call.input(scale_input);
    multiply({.m = batch.m,
              .n = batch.n,
              .k = batch.k,
              .a = bytes_of(call.input(0)),
              .a_zero_point = zero_point_of(call.input(zero_point_input)),
              .packed_b = call.in<int32_t>(1),
              .c = call.output(0).raw(),
              .scale = scale.data<float>(),
              .scale_per_column = scale && scale.count() > 1,
              .bias = call.in<float>(bias_input),
              .residual = call.in<float>(residual_input),
              .activation = activation},
             scratch(call));
  };
}

Values pack_quantized_constant(Rule& r) {
  const Value b = r.input(1);
  if (r.device() != "cpu" || !b.constant() || b.rank() != 2) return {};
  const Value packed = emit("ai.tenon.PackQuantized", {b, r.input(3)});
  return emit(packed_op, {r.input(0), packed, Value(), Value(), r.input(2)},
              {{"packed_shape", Ints{b.size(0), b.size(1)}}});
}

/// Cast(product) * scale, as quantizers write it.
Values absorb_scale(Rule& r) {
  for (int side = 0; side < 2; ++side) {
    const Value y = r.input(side);
    const Value scale = r.input(1 - side);
    const Node conversion = y.producer("Cast");
    if (!conversion || y.dtype() != DType::float32 || !y.used_once() || !conversion.input(0).used_once()) continue;
    const Node product = conversion.input(0).producer(packed_op);
    if (!product || product.input(scale_input) || !fits_into(scale, y)) continue;
    if (scale.dims().product(0, scale.rank() - 1) == 1) return emit_with_input(product, scale_input, scale);
  }
  return {};
}

Values expand_linear(Rule& r) {
  const auto as_float = [&](int i) { return cast(r.input(i), DType::float32); };
  const Value sums = byte_types.contains(r.input(0).dtype()) && byte_types.contains(r.input(3).dtype())
                         ? emit("MatMulInteger", {r.input(0), r.input(3), r.input(2), r.input(5)})
                         : emit("MatMul", {as_float(0) - per_row(as_float(2)), as_float(3) - as_float(5)});
  const Value scaled = cast(sums, DType::float32) * (per_row(as_float(1)) * as_float(4) / per_row(as_float(6)));
  const DType dtype = r.input(7).dtype();
  const auto quantize = [](Value x, DType to) {
    return emit("QuantizeLinear", {x, scalar(DType::float32, 1)}, {{"output_dtype", to}});
  };
  if (r.input(7).has_shape() && r.input(7).count() == 1) {
    return emit("QuantizeLinear", {scaled, scalar(DType::float32, 1), reshape(r.input(7), ints({}))});
  }
  // Rounding comes first, since a tie would go the other way after an odd zero point.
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
      .simplify(widen_for_zero_points)
      .traits(trait::surrogate_gradient)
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

  with_epilogue(
      pack.op("ai.tenon", "QuantizedMatMul", 1).type("T", byte_types).input("A", "T").input("B", DType::int32))
      .doc("MatMulInteger with a packed B; or, with a scale, activation(scale A B + bias + residual).")
      .input("a_zero_point", "T", param::optional)
      .input("scale", DType::float32, param::optional)
      .output("Y", DType::int32 | DType::float32)
      .required<Ints>("packed_shape")
      .shape(packed_shape)
      .kernel(byte_types, prepare_packed)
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
        c.set(0, {packed_bytes_size(c.input(0).size(0), c.input(0).size(1))});
      })
      .kernel(byte_types, [](Call& call) {
        const TensorView b = call.input(0);
        pack_input(b, 0, b.size(0), b.size(1), call.input(1), call.out<int32_t>(0));
      });

  pack.rewrite("packed 8-bit weights", "MatMulInteger", Stage::fuse, pack_quantized_constant);
  pack.rewrite("scale into 8-bit product", "Mul", Stage::fuse, absorb_scale);
}

}  // namespace tenon
