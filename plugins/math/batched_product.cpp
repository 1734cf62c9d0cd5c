#include "plugins/math/batched_product.hpp"

namespace tenon {
namespace {

/// The multiplications that pay for a thread.
constexpr int64_t min_thread_work = 1 << 17;
/// Starting a product takes about as long as this many of them.
constexpr int64_t product_overhead = 1 << 11;
/// With this many products per thread, an uneven share costs less than splitting each product does.
constexpr int64_t many_per_thread = 4;

template <class List>
List batch_axes(const List& dims) {
  return dims.slice(0, dims.size() - 2);
}

}  // namespace

Dims product_dims(const Dims& a, const Dims& b) {
  require(!a.empty() && !b.empty(), "the shapes ", a, " and ", b, " cannot be multiplied, as one is a scalar's");
  const Dim b_rows = b[b.size() == 1 ? 0 : -2];
  require(!differs(a[-1], b_rows), "the shapes ", a, " and ", b, " cannot be multiplied: the first has ", a[-1],
          " columns, but the second has ", b_rows, " rows");
  Dims dims = broadcast(batch_axes(a), batch_axes(b));
  if (a.size() > 1) dims.push_back(a[-2]);
  if (b.size() > 1) dims.push_back(b[-1]);
  return dims;
}

Shape known_sizes(const Dims& dims) {
  Shape shape;
  for (const Dim size : dims) shape.push_back(size.raw());
  return shape;
}

ProductBatch::ProductBatch(const Shape& a, const Shape& b, bool stack_rows)
    : m(a.size() > 1 ? a[-2] : 1), n(b.size() > 1 ? b[-1] : 1), k(a[-1]) {
  const Shape a_batch = batch_axes(a);
  const Shape b_batch = batch_axes(b);
  if (m == 0 || n == 0) return;
  if (stack_rows && b_batch.product() == 1) {
    m *= a_batch.product();
    pairs.push_back({0, 0});
    return;
  }
  const Shape shape =
      known_sizes(broadcast(Dims(a_batch.begin(), a_batch.end()), Dims(b_batch.begin(), b_batch.end())));
  const Walk<2> walk(shape, {broadcast_strides(a_batch, shape), broadcast_strides(b_batch, shape)});
  pairs.reserve(walk.count());
  walk.runs(0, walk.count(), [&](const Walk<2>::Offsets& at, int64_t length) {
    for (int64_t i = 0; i < length; ++i)
      pairs.push_back({at[0] + i * walk.inner_stride(0), at[1] + i * walk.inner_stride(1)});
  });
}

template <class T>
void multiply_batch(const ProductBatch& batch, const Product<T>& first) {
  if (batch.count() == 1) return multiply(first);
  const auto product = [&](int64_t i) {
    Product<T> one = first;
    one.a.data += batch.pairs[i].a * batch.m * batch.k;
    one.b.data += batch.pairs[i].b * batch.k * batch.n;
    one.c += i * batch.m * batch.n;
    if (one.residual != nullptr) one.residual += i * batch.m * batch.n;
    return one;
  };
  const int64_t work = batch.m * batch.n * batch.k + product_overhead;
  const int64_t threads = thread_count();
  if (batch.count() % threads != 0 && batch.count() < many_per_thread * threads && work > threads * min_thread_work) {
    for (int64_t i = 0; i < batch.count(); ++i) multiply(product(i));
    return;
  }
  parallel_for(batch.count(), ceil_div(min_thread_work, work), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) multiply(product(i));
  });
}

template void multiply_batch(const ProductBatch&, const Product<float>&);
template void multiply_batch(const ProductBatch&, const Product<double>&);

}  // namespace tenon
