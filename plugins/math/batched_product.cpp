#include "plugins/math/batched_product.hpp"

#include "plugins/common/thread_work.hpp"

namespace tenon {
namespace {

/// Starting a product takes about as long as this many of them.
constexpr int64_t product_overhead = 1 << 11;
/// With this many products per thread, an uneven share costs less than splitting each product does.
constexpr int64_t many_per_thread = 4;

}  // namespace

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
