// The fused attention op and its gradient. The operands' leading axes broadcast, and each is read through a permutation
// of its axes.
#include "plugins/nn/attention/blocks.hpp"
#include "plugins/nn/attention/one_query.hpp"

namespace tenon::fused {
namespace {

Value logical_input(const Rule& r, Operand i) { return transpose(r.input(i), order_of(r, i, r.input(query).rank())); }

Masking masking_of(const Node& node) {
  return {.mask = node.input(mask),
          .later_mask = node.attribute_or("later_mask", 0.0),
          .causal = node.attribute<bool>("is_causal"),
          .mode = masking_mode(node),
          .nan_to_zero = node.attribute<bool>("nan_to_zero")};
}

/// K or V, without what the keys that are not read hold.
Value readable_input(const Rule& r, Operand i) { return masking_of(r).readable(logical_input(r, i)); }

Value probabilities(const Rule& r) {
  const Masking masking = masking_of(r);
  const Value scores = scaled_scores(logical_input(r, query), logical_input(r, key), r.attribute<double>("scale"));
  return masking.weigh(masking.apply(scores));
}

Value stored_form(const Rule& r, Operand i, Value x) {
  return transpose(x, inverse_order(order_of(r, i, r.input(query).rank())));
}

Values expand_attention(Rule& r) {
  return stored_form(r, result, emit("MatMul", {probabilities(r), readable_input(r, value)}));
}

void attention_gradient(Gradient& g) {
  Values inputs{g.input(query), g.input(key), g.input(value), g.input(mask), g.output_grad(0)};
  // The backward pass multiplies all keys and values, if only by 0.
  if (g.input(mask) && masking_mode(g) == Masking::Mode::skip) {
    for (const Operand i : {key, value}) inputs[i] = stored_form(g, i, readable_input(g, i));
  }
  const Values found = emit(4, "ai.tenon.FusedAttentionGrad", inputs, g.attributes());
  for (const Operand i : {query, key, value, mask}) g.set(i, found[i]);
}

Values expand_attention_gradient(Rule& r) {
  const auto product = [](Value a, Value b, bool a_transposed, bool b_transposed) {
    return emit("ai.tenon.TransposedMatMul", {a, b}, {{"transA", a_transposed}, {"transB", b_transposed}});
  };
  const auto scale = r.attribute<double>("scale");
  const Value dy = logical_input(r, result);
  const Value p = probabilities(r);
  const Value dp = product(dy, logical_input(r, value), false, true);
  const Value ds = emit("ai.tenon.SoftmaxGrad", {expand(p, shape_of(dp)), dp});
  return {stored_form(r, query, product(ds, logical_input(r, key), false, false) * scale),
          stored_form(r, key, product(ds, logical_input(r, query), true, false) * scale),
          stored_form(r, value, product(p, dy, true, false)), ds};
}

}  // namespace

Run prepare_attention(Prepare& p) {
  const Operands operands(p, p.output(0));
  const BlockAttention attention(p, operands, false);
  const bool hides_keys =
      (p.attribute<bool>("is_causal") || p.has_attribute("later_mask")) && !p.attribute_or("queries_are_last", false);
  if (operands.queries != 1 || operands.keys == 0 || hides_keys)
    return [attention](Call& call) { attention.forward(call); };
  return [attention, one_query = OneQuery(p, operands)](Call& call) {
    if (!one_query.run(call)) attention.forward(call);
  };
}

TENON_OPS(pack) {
  attention_schema(pack, "FusedAttention")
      .doc(
          "softmax(scale Q K' + mask) V, where each operand stands for its transpose by its perm. "
          "later_mask stands for a mask that has this number for the keys after each query's own, and otherwise 0.")
      .output("Y", "T")
      .shape([](Infer& c) { c.set(0, stored_dims(c, result)); })
      .gradient(attention_gradient)
      .expansion(expand_attention)
      .kernel(DType::float32, prepare_attention)
      .example(
          "(float[2, 19, 3, 8] x, float[2, 3, 8, 21] k, float[2, 3, 21, 5] v) => (float[2, 3, 19, 5] y) { "
          "q = Transpose <perm = [0, 2, 1, 3]> (x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }");

  attention_schema(pack, "FusedAttentionGrad")
      .doc("The gradients of FusedAttention, for its operands after broadcasting.")
      .input("dY", "T")
      .output("dQ", "T", param::optional)
      .output("dK", "T", param::optional)
      .output("dV", "T", param::optional)
      .output("dmask", "T", param::optional)
      .shape([](Infer& c) {
        for (const Operand i : {query, key, value, mask}) c.set(i, stored_dims(c, i));
        c.expect(result, "dY", stored_dims(c, result));
      })
      .expansion(expand_attention_gradient)
      .kernel<float>([](Prepare& p) -> Run {
        return [attention = BlockAttention(p, Operands(p, p.input(result)), true)](Call& call) {
          attention.backward(call);
        };
      });
}

}  // namespace tenon::fused
