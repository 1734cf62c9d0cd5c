// Attention whose scores and probabilities pass through the model's own graphs.
#include "plugins/common/images.hpp"
#include "plugins/common/index_arithmetic.hpp"

namespace tenon {
namespace {

Value modified(const Rule& r, const char* attribute, Value x) {
  if (!r.has_attribute(attribute)) return x;
  const auto body = r.attribute<Body>(attribute);
  require(body.output_count() == 1, attribute, " has ", body.output_count(), " outputs, but one is expected");
  const Value y = inline_body(body, x)[0];
  require(y.dtype() == x.dtype() && (!y.has_rank() || !differs(y.dims(), x.dims())), attribute,
          " must keep its input's type and shape, ", x.dtype(), x.dims());
  return y;
}

Values expand_flex_attention(Rule& r) {
  const DType dtype = r.input(0).dtype();
  const DType inner = dtype == DType::float64 ? dtype : DType::float32;
  const DType precision = r.attribute_or("softmax_precision", inner);
  require(floats.contains(precision), "softmax_precision is ", precision, ", but a float type is expected");
  for (const Value x : r.inputs())
    require(x.rank() == 4, "an input has the shape ", x.dims(), ", but rank 4 is expected");
  const Value q = cast(r.input(0), inner);
  const Value k = cast(r.input(1), inner);
  const Value v = cast(r.input(2), inner);
  same(k.dim(1), v.dim(1), "the heads of K and V");

  // The query heads that share a key head get an axis of their own, along which that head broadcasts.
  const auto shared_product = [&](Value a, Value b) {
    const Value key_heads = axis_size(b, 1);
    const Value grouped = reshape(a, concat({axis_size(a, 0), key_heads, axis_size(a, 1) / key_heads, shape_of(a, 2)}));
    return merge_axes(emit("MatMul", {grouped, unsqueeze(b, {2})}), 1, 3);
  };
  const Value scale = r.has_attribute("scale") ? scalar(inner, r.attribute<double>("scale"))
                                               : 1 / emit("Sqrt", {cast(axis_size(q, 3), inner)});
  const Value scores = cast(shared_product(q * scale, transpose(k, {0, 1, 3, 2})), precision);
  const Value probabilities = emit("Softmax", {modified(r, "score_mod", scores)});
  return cast(shared_product(cast(modified(r, "prob_mod", probabilities), inner), v), dtype);
}

}  // namespace

TENON_OPS(pack) {
  pack.know_opset("ai.onnx.preview", 1);
  pack.op("ai.onnx.preview", "FlexAttention", 1)
      .doc("Scaled dot-product attention, with graphs that change the scores and the probabilities.")
      .type("T1", floats)
      .input("Q", "T1")
      .input("K", "T1")
      .input("V", "T1")
      .output("Y", "T1")
      .optional<float>("scale")
      .optional<Body>("score_mod")
      .optional<Body>("prob_mod")
      .optional<int64_t>("softmax_precision")
      .expansion(expand_flex_attention)
      .example("[2, 4, 3, 8], [2, 2, 5, 8], [2, 2, 5, 6]");
}

}  // namespace tenon
