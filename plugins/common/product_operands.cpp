#include "plugins/common/product_operands.hpp"

#include <algorithm>

namespace tenon {
namespace {

/// In the order of Activation.
const std::initializer_list<const char*> activation_names = {"none",    "relu", "gelu", "gelu_tanh",
                                                             "sigmoid", "tanh", "swish"};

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

Op with_epilogue(const Op& op) {
  return op.input("bias", DType::float32, param::optional)
      .input("residual", DType::float32, param::optional)
      .choice("activation", activation_names);
}

void set_product_dims(const Infer& c, const Dims& dims) {
  c.set(0, dims);
  if (c.input(bias_input)) same(c.input(bias_input).dims().product(), dims[-1], "the bias's size and the columns");
  c.expect(residual_input, "residual", dims);
}

Activation prepare_epilogue(const Prepare& p) {
  if (p.input(residual_input)) p.may_overwrite(0, residual_input);
  const auto name = p.attribute<std::string_view>("activation");
  return static_cast<Activation>(std::find(activation_names.begin(), activation_names.end(), name) -
                                 activation_names.begin());
}

}  // namespace tenon
