// Matrix products.
#include <numeric>

#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// Multiplications from which a BLAS's better tiles outweigh its longer start.
constexpr double least_library_work = 1 << 21;

/// An operand of MatMul, as a stack of matrices.
struct Stack {
  Stack(Shape shape, bool transposed, bool is_left) {
    if (shape.size() == 1) shape.insert(is_left ? 0 : 1, 1);
    rows = shape[transposed ? -1 : -2];
    columns = shape[transposed ? -2 : -1];
    batch = shape.slice(0, shape.size() - 2);
    operand = {transposed, shape[-1]};
  }

  Strides strides(const Shape& whole_batch) const {
    Strides found = broadcast_strides(batch, whole_batch);
    for (int64_t& stride : found) stride *= rows * columns;
    return found;
  }

  int64_t rows, columns;
  Shape batch;
  Products::Operand operand;
};

Run prepare_matmul(Prepare& p) {
  const Stack a(p.input(0).shape(), p.attribute_or("transA", false), true);
  const Stack b(p.input(1).shape(), p.attribute_or("transB", false), false);
  Shape batch = p.output(0).shape().slice(0, std::max(a.batch.size(), b.batch.size()));
  Products products{a.rows, b.columns, a.columns, a.operand, b.operand};
  Layout matrices = make_layout(batch, {a.strides(batch), b.strides(batch)});
  // Matrices that share their right side are the rows of one.
  if (b.batch.product() == 1 && !a.operand.transposed) {
    products.m *= batch.product();
    matrices = make_layout({}, {});
  }
  return [multiply = Multiply(p, p.input(0).dtype(), products, matrices)](Call& call) {
    multiply(call.input(0), call.input(1), call.output(0));
  };
}

/// What a Transpose of the last two axes made this from; absent if none did.
Value untransposed(Value x) {
  const Node transpose = x.producer("Transpose");
  if (!transpose || !x.has_rank() || x.rank() < 2) return {};
  Ints swapped(x.rank());
  std::iota(swapped.begin(), swapped.end(), 0);
  std::swap(swapped[x.rank() - 2], swapped[x.rank() - 1]);
  return transpose.attribute_or("perm", Ints{1, 0}) == swapped ? transpose.input(0) : Value();
}

Values absorb_transposes(Rule& r) {
  const auto is_stack = [](Value x) { return x.has_rank() && x.rank() >= 2; };
  const Value a = untransposed(r.input(0));
  const Value b = untransposed(r.input(1));
  if ((!a && !b) || !reals.contains(r.input(0).dtype()) || !is_stack(r.input(0)) || !is_stack(r.input(1))) return {};
  return emit("ai.tenon.TransposedMatMul", {a ? a : r.input(0), b ? b : r.input(1)},
              {{"transA", static_cast<bool>(a)}, {"transB", static_cast<bool>(b)}});
}

}  // namespace

// A recurrent layer that is being trained has an attribute in place of the annotation.
Rounding allowed_rounding(const AttributeReader& node) {
  if (node.allows_bf16() || node.attribute_or("bf16", false)) return Rounding::bf16;
  return node.attribute_or(tf32_annotation, false) ? Rounding::tf32 : Rounding::none;
}

Multiply::Multiply(const Prepare& p, DType dtype, const Products& products)
    : Multiply(p, dtype, products,
               make_layout({products.batch}, {{products.a.batch_stride}, {products.b.batch_stride}})) {}

Multiply::Multiply(const Prepare& p, DType dtype, const Products& products, const Layout& batch)
    : products_(products), batch_(batch), stream_(&as_stream(p.stream())) {
  products_.rounding = allowed_rounding(p);
  products_.batch = batch.count;
  products_.a.batch_stride = batch.rank == 1 ? batch.stride[0][0] : 0;
  products_.b.batch_stride = batch.rank == 1 ? batch.stride[1][0] : 0;
  const double work = static_cast<double>(batch.count * products.m * products.n) * static_cast<double>(products.k);
  if (batch.rank > 1 || work < least_library_work) kernel_.emplace(p, "product", dtype);
}

void Multiply::operator()(Array a, Array b, Array c) const {
  const Products& p = products_;
  if (!kernel_) return stream_->multiply(p, a, b, c);
  kernel_->groups(p.batch * ceil_div(p.m, TILE) * ceil_div(p.n, TILE),
                  {batch_, p.m, p.n, p.k, p.a.transposed, p.a.row_stride, p.b.transposed, p.b.row_stride, a, b, c});
}

TENON_OPS(pack) {
  add_kernel(pack, "MatMul", reals, prepare_matmul);
  add_kernel(pack, "ai.tenon.TransposedMatMul", reals, prepare_matmul);
  pack.rewrite("transposes into products", "MatMul", Stage::fuse, absorb_transposes);
}

}  // namespace tenon::gpu
