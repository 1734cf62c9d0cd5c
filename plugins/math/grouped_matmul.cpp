// Products in which each row picks its own matrix, as a mixture of experts' tokens do.
#include <cstring>
#include <numeric>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/product.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// The rows in the order of their groups, so that each group takes one product.
class RowsByGroup {
 public:
  RowsByGroup(TensorView groups, int64_t count) : starts_(count + 1), rows_(groups.count()) {
    const Ints group_of = groups.ints();
    for (const int64_t group : group_of) {
      require(group >= 0 && group < count, "the group index ", group, " is out of range for ", count, " groups");
      ++starts_[group + 1];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    Ints next = starts_;
    for (int64_t row = 0; row < std::ssize(group_of); ++row) rows_[next[group_of[row]]++] = row;
  }

  int64_t start(int64_t group) const { return starts_[group]; }
  int64_t size(int64_t group) const { return starts_[group + 1] - starts_[group]; }

  void sort(TensorView x, void* sorted) const {
    const int64_t bytes = x.size(1) * size_of(x.dtype());
    for (int64_t i = 0; bytes > 0 && i < std::ssize(rows_); ++i)
      std::memcpy(static_cast<std::byte*>(sorted) + i * bytes, x.raw() + rows_[i] * bytes, bytes);
  }

  void unsort(const void* sorted, TensorView y) const {
    const int64_t bytes = y.size(1) * size_of(y.dtype());
    for (int64_t i = 0; i < std::ssize(rows_); ++i)
      std::memcpy(y.raw() + rows_[i] * bytes, static_cast<const std::byte*>(sorted) + i * bytes, bytes);
  }

 private:
  Ints starts_;
  Ints rows_;
};

Value grouped_product(Value x, Value weights, Value groups, bool transposed) {
  return emit("ai.tenon.GroupedProduct", {x, weights, groups}, {{"transB", transposed}});
}

void infer_grouped_product(Infer& c) {
  const Dims x = c.dims(0, "input", 2);
  const Dims weights = c.dims(1, "weights", 3);
  const bool transposed = c.attribute<bool>("transB");
  same(x[1], weights[transposed ? 2 : 1], "the inner sizes");
  c.set(0, {same(x[0], c.dims(2, "groups", 1)[0], "the numbers of rows"), weights[transposed ? 1 : 2]});
}

template <class T>
Run prepare_grouped_product(Prepare& p) {
  const int64_t k = p.input(0).size(1);
  const int64_t n = p.output(0).size(1);
  const bool transposed = p.attribute<bool>("transB");
  const auto x = p.scratch<T>(p.input(0).count());
  const auto y = p.scratch<T>(p.output(0).count());
  return [=](Call& call) {
    const RowsByGroup rows(call.input(2), call.input(1).size(0));
    rows.sort(call.input(0), x(call));
    for (int64_t group = 0; group < call.input(1).size(0); ++group) {
      const T* weights = call.in<T>(1) + group * k * n;
      if (rows.size(group) == 0) continue;
      multiply(Product<T>{.m = rows.size(group),
                          .n = n,
                          .k = k,
                          .a = {x(call) + rows.start(group) * k, k},
                          .b = transposed ? Matrix<T>{weights, k}.transposed() : Matrix<T>{weights, n},
                          .c = y(call) + rows.start(group) * n,
                          .c_stride = n});
    }
    rows.unsort(y(call), call.output(0));
  };
}

void grouped_product_gradient(Gradient& g) {
  const bool transposed = g.attribute<bool>("transB");
  const Value x = g.input(0);
  const Value dy = g.output_grad(0);
  g.set(0, grouped_product(dy, g.input(1), g.input(2), !transposed));
  g.set(1, emit("ai.tenon.GroupedProductGrad", {transposed ? dy : x, transposed ? x : dy, g.input(2), g.input(1)}));
}

Values expand_grouped_product(Rule& r) {
  const Value picked = gather(r.input(1), r.input(2));
  const Value weights = r.attribute<bool>("transB") ? transpose(picked, {0, 2, 1}) : picked;
  return squeeze(emit("MatMul", {unsqueeze(r.input(0), {1}), weights}), {1});
}

void infer_grouped_outer(Infer& c) {
  const Dims like = c.dims(3, "like", 3);
  const Dim rows = c.dims(2, "groups", 1)[0];
  c.expect(0, "A", {rows, like[1]});
  c.expect(1, "B", {rows, like[2]});
  c.set(0, like);
}

template <class T>
Run prepare_grouped_outer(Prepare& p) {
  const int64_t m = p.input(0).size(1);
  const int64_t n = p.input(1).size(1);
  const auto a = p.scratch<T>(p.input(0).count());
  const auto b = p.scratch<T>(p.input(1).count());
  return [=](Call& call) {
    const RowsByGroup rows(call.input(2), call.output(0).size(0));
    rows.sort(call.input(0), a(call));
    rows.sort(call.input(1), b(call));
    for (int64_t group = 0; group < call.output(0).size(0); ++group) {
      multiply(Product<T>{.m = m,
                          .n = n,
                          .k = rows.size(group),
                          .a = Matrix<T>{a(call) + rows.start(group) * m, m}.transposed(),
                          .b = {b(call) + rows.start(group) * n, n},
                          .c = call.out<T>(0) + group * m * n,
                          .c_stride = n});
    }
  };
}

void grouped_outer_gradient(Gradient& g) {
  g.set(0, grouped_product(g.input(1), g.output_grad(0), g.input(2), true));
  g.set(1, grouped_product(g.input(0), g.output_grad(0), g.input(2), false));
}

Values expand_grouped_outer(Rule& r) {
  return gather_grad(unsqueeze(r.input(0), {2}) * unsqueeze(r.input(1), {1}), r.input(2), r.input(3));
}

void infer_grouped_matmul(Infer& c) {
  const Dims x = c.dims(0, "input", 2);
  const Dims weights = c.dims(1, "weights", 3);
  const Dims groups = c.dims(2, "group_indices", 2);
  const Dim n = weights[c.attribute<int64_t>("transB") != 0 ? 1 : 2];
  c.expect(3, "bias", {weights[0], n});
  c.set(0, {same(x[0], groups[0], "the numbers of rows"), groups[1], n});
}

Values expand_grouped_matmul(Rule& r) {
  const Value groups = r.input(2);
  const Value repeated = expand(unsqueeze(r.input(0), {1}), concat({shape_of(groups), ints({1})}));
  const Value rows = emit("Flatten", {repeated}, {{"axis", 2}});
  const Value products = grouped_product(rows, r.input(1), as_vector(groups), r.attribute<int64_t>("transB") != 0);
  const Value y = reshape(products, concat({shape_of(groups), axis_size(products, 1)}));
  return r.input(3) ? y + gather(r.input(3), groups) : y;
}

}  // namespace

TENON_OPS(pack) {
  pack.op("GroupedMatMul", 29)
      .doc("Multiplies each row by the matrix of each group that it selects, and adds that group's bias.")
      .type("T", floats)
      .input("input", "T")
      .input("weights", "T")
      .input("group_indices", index_types)
      .input("bias", "T", param::optional)
      .output("output", "T")
      .attribute("transB", 0)
      .shape(infer_grouped_matmul)
      .expansion(expand_grouped_matmul)
      .example("[5, 4], [3, 4, 6], int64[5, 2] in 0..2, [3, 6]");

  pack.op("ai.tenon", "GroupedProduct", 1)
      .doc("output[i] = input[i] weights[groups[i]]")
      .type("T", floats)
      .input("input", "T")
      .input("weights", "T")
      .input("groups", index_types)
      .output("output", "T")
      .attribute("transB", 0)
      .shape(infer_grouped_product)
      .gradient(grouped_product_gradient)
      .expansion(expand_grouped_product)
      .kernel(DType::float32, prepare_grouped_product<float>)
      .kernel(DType::float64, prepare_grouped_product<double>)
      .example("[9, 4], [3, 19, 4], int64[9] in 0..2 <transB = 1>");

  pack.op("ai.tenon", "GroupedProductGrad", 1)
      .doc("For each group, the sum of the outer products of its rows of A and B.")
      .type("T", floats)
      .input("A", "T")
      .input("B", "T")
      .input("groups", index_types)
      .input("like", "T", param::shape_only)
      .output("output", "T")
      .shape(infer_grouped_outer)
      .gradient(grouped_outer_gradient)
      .expansion(expand_grouped_outer)
      .kernel(DType::float32, prepare_grouped_outer<float>)
      .kernel(DType::float64, prepare_grouped_outer<double>)
      .example("[9, 4], [9, 19], int64[9] in 0..2, [4, 4, 19]");
}

}  // namespace tenon
