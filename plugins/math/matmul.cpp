// MatMul and Gemm.
#include <cmath>

#include "plugins/common/thread_work.hpp"
#include "plugins/math/batched_product.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

constexpr TypeSet product_types = floats | DType::int32 | DType::int64 | DType::uint32 | DType::uint64;

/// A smaller frozen weight keeps a transposed copy for the backward pass, which is faster on few rows.
constexpr int64_t least_shared_weight = 1 << 16;

Value matmul(Value a, Value b) { return emit("MatMul", {a, b}); }

Value transpose_matrices(Value x) { return transpose(x, matrix_transposition(x.rank())); }

/// All the rows of a tensor, as one matrix.
Value stack_rows(Value x) { return x.has_rank() && x.rank() == 2 ? x : emit("Flatten", {x}, {{"axis", -1}}); }

/// dy b'. A frozen weight's transpose would be a second copy of it.
Value times_transposed(const Gradient& g, Value dy, Value b) {
  const bool is_frozen = g.training() && b.constant() && b.count() >= least_shared_weight;
  const bool gets_packed = g.device() == "cpu" && b.dtype() == DType::float32 && !g.allows_bf16();
  return is_frozen && gets_packed ? emit("ai.tenon.AdjointMatMul", {dy, b}) : matmul(dy, transpose_matrices(b));
}

void matmul_gradient(Gradient& g) {
  require(g.input(1).has_rank() && (g.input(1).rank() <= 2 || g.input(0).has_rank()),
          "the gradient needs to know the rank of B, and if that is over 2 also the rank of A");
  // A vector becomes a matrix.
  const bool column = g.input(1).rank() == 1;
  const Value b = column ? unsqueeze(g.input(1), {1}) : g.input(1);
  Value dy = column ? unsqueeze(g.output_grad(0), {-1}) : g.output_grad(0);
  if (b.rank() == 2) {
    // A matrix that the whole batch shares gets its gradient from one product.
    const Value db = matmul(transpose(stack_rows(g.input(0)), {1, 0}), stack_rows(dy));
    if (g.needs(0)) g.set(0, times_transposed(g, dy, b));
    g.set(1, column ? squeeze(db, {1}) : db);
    return;
  }
  const bool row = g.input(0).rank() == 1;
  const Value a = row ? unsqueeze(g.input(0), {0}) : g.input(0);
  if (row) dy = unsqueeze(dy, {-2});
  if (g.needs(0)) g.set(0, sum_like(matmul(dy, transpose_matrices(b)), g.input(0)));
  if (g.needs(1)) g.set(1, sum_like(matmul(transpose_matrices(a), dy), b));
}

template <class T>
Run prepare_matmul(Prepare& p) {
  return [batch = ProductBatch(p.input(0).shape(), p.input(1).shape()), bf16 = p.allows_bf16()](Call& call) {
    multiply_batch<T>(batch, {.m = batch.m,
                              .n = batch.n,
                              .k = batch.k,
                              .a = {call.in<T>(0), batch.k},
                              .b = {call.in<T>(1), batch.n},
                              .c = call.out<T>(0),
                              .c_stride = batch.n,
                              .bf16 = bf16});
  };
}

/// Sums wrap around, so signed and unsigned integers have the same bits.
Run prepare_integer_matmul(Prepare& p) {
  return [batch = ProductBatch(p.input(0).shape(), p.input(1).shape())](Call& call) {
    const int64_t rows_per_thread = ceil_div(min_thread_elements, batch.n * batch.k + 1);
    parallel_for(batch.count() * batch.m, rows_per_thread, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const ProductBatch::Pair pair = batch.pairs[row / batch.m];
        const uint64_t* a = call.input(0).raw<uint64_t>() + (pair.a * batch.m + row % batch.m) * batch.k;
        const uint64_t* b = call.input(1).raw<uint64_t>() + pair.b * batch.k * batch.n;
        uint64_t* c = call.output(0).raw<uint64_t>() + row * batch.n;
        std::fill_n(c, batch.n, 0);
        for (int64_t i = 0; i < batch.k; ++i) {
          for (int64_t j = 0; j < batch.n; ++j) c[j] += a[i] * b[i * batch.n + j];
        }
      }
    });
  };
}

/// A Transpose, even one that moves nothing, refuses any other rank than 2.
Value gemm_operand(Value x, const char* name, bool transposed) {
  require(!x.has_rank() || x.rank() == 2, name, " has rank ", x.has_rank() ? x.rank() : 0,
          ", but a matrix is expected");
  if (transposed) return transpose(x, {1, 0});
  return x.has_rank() ? x : transpose(x, {0, 1});
}

/// From opset 29 on, A may be a vector or a stack of matrices.
Value gemm_stack(Value a, bool transposed) { return transposed && a.rank() > 1 ? transpose_matrices(a) : a; }

Values expand_gemm(Rule& r, bool takes_stacks) {
  const auto alpha = r.attribute<double>("alpha");
  const auto beta = r.attribute<double>("beta");
  const DType dtype = r.input(0).dtype();
  // Integers stay exact unless a factor has a fraction.
  const bool whole = integers.contains(dtype) && alpha == std::trunc(alpha) && beta == std::trunc(beta);
  const DType inner = whole ? dtype : working_type(dtype);
  const auto scaled = [](Value x, double factor) { return factor == 1 ? x : x * factor; };

  const bool trans_a = r.attribute<bool>("transA");
  const Value given = cast(r.input(0), inner);
  const Value a = takes_stacks ? gemm_stack(given, trans_a) : gemm_operand(given, "A", trans_a);
  const Value b = gemm_operand(cast(r.input(1), inner), "B", r.attribute<bool>("transB"));
  const Value product = scaled(matmul(a, b), alpha);
  const Value c = r.input(2);
  if (!c || beta == 0) return cast(product, dtype);
  const Value sum = product + scaled(cast(c, inner), beta);
  if (c.has_rank()) {
    require(!differs(sum.dims(), product.dims()), "C has the shape ", c.dims(), ", which does not broadcast to ",
            product.dims());
  }
  return cast(sum, dtype);
}

/// On a matrix, every version means the same.
Values upgrade_gemm(Rule& r) {
  if (!r.input(0).has_rank() || r.input(0).rank() != 2) return expand_gemm(r, false);
  return emit("Gemm", r.inputs(), r.attributes({"broadcast"}));
}

Dims transposed_dims(const Infer& c, int i, const char* flag) {
  Dims dims = c.input(i).dims();
  require(dims.size() >= 2, "input ", i, " has the shape ", dims, ", but matrices are expected");
  if (c.attribute<bool>(flag)) std::swap(dims[-1], dims[-2]);
  return dims;
}

Values expand_transposed_matmul(Rule& r) {
  const auto operand = [&](int i, const char* flag) {
    return r.attribute<bool>(flag) ? transpose_matrices(r.input(i)) : r.input(i);
  };
  return matmul(operand(0, "transA"), operand(1, "transB"));
}

Op define_gemm(const Pack& pack, int since) {
  return pack.op("Gemm", since)
      .doc("alpha A B + beta C, where A and B may be transposed first.")
      .traits(trait::safe_in_bf16)
      .type("T", product_types)
      .input("A", "T")
      .input("B", "T")
      .input("C", "T", param::optional)
      .output("Y", "T")
      .attribute("alpha", 1.0F)
      .attribute("beta", 1.0F)
      .attribute("transA", 0)
      .attribute("transB", 0)
      .expansion(since >= 29 ? +[](Rule& r) { return expand_gemm(r, true); } : upgrade_gemm);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("MatMul", 1)
      .doc("The matrix product, over broadcast stacks of matrices.")
      .traits(trait::widens_ints | trait::safe_in_bf16)
      .type("T", product_types)
      .input("A", "T")
      .input("B", "T")
      .output("Y", "T")
      .hint<std::string>("__partials_type")
      .hint<std::string>("__serialize_matmul_mode")
      .hint<int64_t>("__serialize_matmul_factor")
      .hint<int64_t>("__serialize_matmul_precision")
      .shape([](Infer& c) { c.set(0, product_dims(c.input(0).dims(), c.input(1).dims())); })
      .gradient(matmul_gradient)
      .kernel(DType::float32, prepare_matmul<float>)
      .kernel(DType::float64, prepare_matmul<double>)
      .kernel(DType::int64 | DType::uint64, prepare_integer_matmul)
      .example("[2, 19, 37], [37, 41]")
      .example("(float[5, 9] a, float[7, 9] b) => (float[5, 7] y) { t = Transpose(b)  y = MatMul(a, t) }");

  pack.op("ai.tenon", "TransposedMatMul", 1)
      .doc("MatMul of matrices that may be stored transposed, for devices whose products read either form.")
      .type("T", floats)
      .input("A", "T")
      .input("B", "T")
      .output("Y", "T")
      .attribute("transA", 0)
      .attribute("transB", 0)
      .shape([](Infer& c) { c.set(0, product_dims(transposed_dims(c, 0, "transA"), transposed_dims(c, 1, "transB"))); })
      .expansion(expand_transposed_matmul);

  define_gemm(pack, 6).attribute("broadcast", 0);
  define_gemm(pack, 7);
  define_gemm(pack, 29);
}

}  // namespace tenon
