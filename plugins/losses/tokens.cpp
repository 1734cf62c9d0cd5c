// The loss of a language model. Its logits are by far its largest value, so they are made for a few tokens at a time,
// and only for those that are scored.
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/patterns.hpp"
#include "plugins/losses/classes.hpp"

namespace tenon {
namespace {

enum TokenInput { mask_input = 2, scored_input };

/// A part has about this many logits, but enough rows to pay for reading the weights.
constexpr int64_t part_logits = 1 << 23;
constexpr int64_t least_part_rows = 128;

Value emit_like(const Node& node, const Values& inputs) {
  const std::string op = node.domain().empty() ? text(node.op_type()) : text(node.domain(), ".", node.op_type());
  return emit(op, inputs, node.attributes());
}

bool multiplies_rows(const Node& node) {
  return node.is("ai.tenon.DequantizeMatMul") ||
         (node.is("MatMul") && node.input(1).has_rank() && node.input(1).rank() == 2);
}

/// Those that heads have: a bias, a scale, a soft cap, an adapter's sum.
bool acts_on_elements(const Node& node) {
  const auto ops = {"Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity"};
  return std::ranges::any_of(ops, [&](const char* op) { return node.is(op); });
}

bool is_shared_by_rows(Value x) { return x.has_rank() && x.rank() <= 1; }

/// The left side of a product from whose rows those of x follow. False unless all of x comes from such products.
Value hidden_state_of(Value x) {
  const Node node = x.producer();
  if (!x.has_rank() || x.rank() < 2) return {};
  if (multiplies_rows(node)) return node.input(0);
  Value hidden;
  for (const Value operand : acts_on_elements(node) ? node.inputs() : Values()) {
    if (is_shared_by_rows(operand)) continue;
    hidden = same_dims(operand, x) ? hidden_state_of(operand) : Value();
    if (!hidden) return {};
  }
  return hidden;
}

/// Computes some rows of a value that has a hidden state.
Value compute_rows(Value x, Value rows) {
  const Node node = x.producer();
  Values inputs = node.inputs();
  if (multiplies_rows(node)) {
    inputs[0] = gather(emit("Flatten", {inputs[0]}, {{"axis", -1}}), rows);
    // The product absorbs a tied table's transposition only if it is in the same graph.
    if (const Node flip = inputs[1].producer("Transpose")) inputs[1] = emit_like(flip, flip.inputs());
  } else {
    for (Value& operand : inputs) operand = is_shared_by_rows(operand) ? operand : compute_rows(operand, rows);
  }
  return emit_like(node, inputs);
}

/// For each position of `positions`, the token that follows it, or `ignored` if that is not scored.
Value next_tokens(const Rule& node, Value positions, Value ignored) {
  const auto fitted = [&](Value x) { return emit("ai.tenon.FitTarget", {x, positions}); };
  Value tokens = cast(fitted(node.input(1)), DType::int64);
  for (const int i : {mask_input, scored_input}) {
    if (node.input(i)) tokens = where(cast(fitted(node.input(i)), DType::boolean), tokens, ignored);
  }
  return emit("Pad", {slice(tokens, -1, 1, INT64_MAX), ints({0, 1}), ignored, ints({-1})});
}

Values next_token_loss(Rule& node) {
  const auto smoothing = node.attribute<double>("label_smoothing");
  require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing, ", but must be between 0 and 1");
  return sum_over_next_tokens(node, [&](Value scores, Value labels) {
    return emit("ai.tenon.ClassLoss", {scores, labels}, {{"label_smoothing", smoothing}});
  });
}

}  // namespace

Op token_schema(const Op& op) {
  return op.input("mask", numbers | DType::boolean, param::optional)
      .input("scored", numbers | DType::boolean, param::optional);
}

Values sum_over_next_tokens(const Rule& node, const LabelledSum& sum_of) {
  const Value logits = node.input(0);
  const Value hidden = hidden_state_of(logits);
  const auto ignore_index = node.attribute<int64_t>("ignore_index");
  const Value ignored = constant(DType::int64, {}, Ints{ignore_index});
  // Even a node that read only the logits' shape would keep the head's weights unpacked.
  const Value positions = expand(scalar(DType::float32, 0), shape_of(hidden ? hidden : logits, 0, -1));
  const Value tokens = next_tokens(node, positions, ignored);
  const Value is_scored = emit("Not", {equal(tokens, ignored)});
  const Value count = sum(cast(is_scored, DType::int64));
  const auto total = [&](Value scores, Value targets) {
    const Attributes attributes = {{"class_axis", -1}, {"ignore_index", ignore_index}};
    return sum_of(widen(scores), emit("ai.tenon.Labels", {targets, scores}, attributes));
  };
  if (!hidden) return session_outputs(node, total(logits, tokens), count);

  const Body body = make_body({{DType::int64, unknown_dims(1)}}, [&](const Values& rows) {
    return total(compute_rows(logits, rows[0]), gather(as_vector(tokens), rows[0]));
  });
  const int64_t vocabulary = logits.dim(-1).known() ? logits.size(-1) : part_logits;
  const int64_t part_rows = std::max(part_logits / std::max<int64_t>(vocabulary, 1), least_part_rows);
  const Value summed = emit("ai.tenon.SumOverRows", {is_scored}, {{"body", body}, {"most_rows", part_rows}});
  return session_outputs(node, summed, count);
}

TENON_OPS(pack) {
  token_schema(session_op(pack, "NextTokenLoss", "loss:next_token"))
      .doc("The cross-entropy of each token that `mask` and `scored` allow, given the logits one position earlier.")
      .attribute("ignore_index", torch_ignore_index)
      .attribute("label_smoothing", 0.0)
      .choice("reduction", {"mean", "sum"})
      .expansion(next_token_loss)
      .example("[2, 5, 19], int64[2, 5] in 0..18");
}

}  // namespace tenon
