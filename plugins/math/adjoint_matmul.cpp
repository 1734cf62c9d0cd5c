// The product with a frozen weight's transpose, which reads the same packed weight as the forward pass.
#include <memory>

#include "plugins/common/derivatives.hpp"
#include "plugins/common/product_operands.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr const char* adjoint_op = "ai.tenon.AdjointMatMul";
/// The piece of the transpose that is packed at once, which stays in L2. Both are multiples of any panel's width.
constexpr int64_t adjoint_depth = 384;
constexpr int64_t adjoint_columns = 128;

/// Of B, before it is transposed.
Dims weight_dims(const Infer& c) {
  if (!c.has_attribute("packed_shape")) return c.dims(1, "B", 2);
  Dims dims = c.attribute<Ints>("packed_shape");
  require(dims.size() == 2 && dims[0].raw() >= 0 && dims[1].raw() > 0, "packed_shape is ", dims,
          ", but a matrix's is expected");
  c.expect(1, "the packed B", {dims[0] * packed_size(1, dims[1].raw())});
  return dims;
}

/// Computes columns [begin, end) of c. The b of `whole` is the packed form of its transpose, so each of its panels
/// holds some terms of every column.
void multiply_adjoint(const Product<float>& whole, int64_t begin, int64_t end, float* piece) {
  const int64_t width = packed_panel_width();
  const int64_t depth = round_up(ceil_div(whole.k, ceil_div(whole.k, adjoint_depth)), width);
  for (int64_t top = 0; top < whole.k; top += depth) {
    for (int64_t left = begin; left < end; left += adjoint_columns) {
      Product<float> part{
          .m = whole.m, .n = std::min(adjoint_columns, end - left), .k = std::min(depth, whole.k - top)};
      for (int64_t i = 0; i < part.k; i += width) {
        const Matrix<float> terms{whole.b.data + (top + i) * whole.n + left * width, 1, width};
        for (int64_t j = 0; j < part.n; j += width) {
          pack_matrix(terms.from(0, j), std::min(width, part.k - i), std::min(width, part.n - j),
                      piece + j * part.k + i * width);
        }
      }
      part.a = whole.a.from(0, top);
      part.b = Matrix<float>::from_packed(piece);
      part.c = whole.c + left;
      part.c_stride = whole.c_stride;
      part.accumulate = top > 0;
      if (top == 0 && whole.bias != nullptr) part.bias = whole.bias + left;
      if (top == 0 && whole.residual != nullptr) part.residual = whole.residual + left;
      if (top + part.k == whole.k) part.activation = whole.activation;
      multiply_serial(part);
    }
  }
}

Run prepare_adjoint(Prepare& p) {
  const Shape a = p.input(0).shape();
  Product<float> plan{.m = a.product(0, a.size() - 1), .n = p.output(0).size(-1), .k = a[-1]};
  plan.a = {nullptr, plan.k};
  plan.b = {nullptr, 1, plan.k};
  plan.c_stride = plan.n;
  plan.activation = prepare_epilogue(p);
  return [plan, is_packed = p.has_attribute("packed_shape")](Call& call) {
    Product<float> product = plan;
    product.a.data = call.in<float>(0);
    product.b.data = call.in<float>(1);
    product.bias = call.in<float>(bias_input);
    product.residual = call.in<float>(residual_input);
    product.c = call.out<float>(0);
    if (!is_packed) return multiply(product);
    const int64_t width = packed_panel_width();
    const int64_t grain = ceil_div(min_thread_work, plan.m * plan.k * width);
    parallel_for(ceil_div(plan.n, width), grain, [&](int64_t begin, int64_t end) {
      struct alignas(64) Piece {
        float elements[adjoint_depth * adjoint_columns];
      };
      thread_local const std::unique_ptr<Piece> piece(new Piece);
      multiply_adjoint(product, begin * width, std::min(end * width, plan.n), piece->elements);
    });
  };
}

void adjoint_gradient(Gradient& g) {
  const bool is_plain = !g.has_attribute("packed_shape") && g.attribute<std::string_view>("activation") == "none";
  require(is_plain, "only the plain product has a gradient");
  differentiate_as(g, [](Values operands) {
    Value y = emit("MatMul", {operands[0], transpose(operands[1], {1, 0})});
    for (size_t i = bias_input; i < operands.size(); ++i) y = operands[i] ? y + operands[i] : y;
    return y;
  });
}

/// The session finds that the result equals the forward pass's, and keeps one of them.
Values pack_adjoint_weight(Rule& r) {
  const Value b = r.input(1);
  if (!b.constant() || b.count() == 0 || r.has_attribute("packed_shape")) return {};
  Values inputs = r.inputs();
  inputs[1] = emit("ai.tenon.PackMatrix", {b});
  Attributes attributes = r.attributes();
  attributes.emplace_back("packed_shape", Ints{b.size(0), b.size(1)});
  return emit(adjoint_op, inputs, attributes);
}

}  // namespace

TENON_OPS(pack) {
  with_epilogue(pack.op("ai.tenon", "AdjointMatMul", 1).input("A", DType::float32).input("B", DType::float32))
      .doc("activation(A B' + bias + residual), where B may be packed as for a product with B itself.")
      .output("Y", DType::float32)
      .optional<Ints>("packed_shape")
      .shape([](Infer& c) {
        const Dims b = weight_dims(c);
        set_product_dims(c, product_dims(c.input(0).dims(), {b[1], b[0]}));
      })
      .gradient(adjoint_gradient)
      .kernel(DType::float32, prepare_adjoint)
      .example("[2, 5, 37], [19, 37]");

  pack.rewrite("packed weights", adjoint_op, Stage::layout, pack_adjoint_weight);
}

}  // namespace tenon
