// Rewrites that take over the work which exporters leave around a recurrent node.
#include "plugins/rnn/recurrent.hpp"

namespace tenon {
namespace {

constexpr const char* forward_ops[] = {"LSTM", "GRU", "RNN", "ai.tenon.Recurrent"};

bool is_zero(Value x) {
  const auto all_zero = [](TensorView tensor) {
    return std::all_of(tensor.raw(), tensor.raw() + tensor.bytes(),
                       [](std::byte part) { return part == std::byte{0}; });
  };
  if (const TensorView known = x.constant()) return all_zero(known);
  const Node node = x.producer();
  if (node.is("ConstantOfShape")) return !node.has_attribute("value") || all_zero(node.attribute<TensorView>("value"));
  return (node.is("Expand") || node.is("Slice") || node.is("Cast")) && is_zero(node.input(0));
}

/// Exporters spell out a state of zeros. Without it the first step needs no recurrent product.
Values drop_zero_states(Rule& node) {
  Values inputs = node.inputs();
  for (const int i : {initial_h_input, initial_c_input}) {
    const Value state = node.input(i);
    if (state && is_zero(state)) inputs[i] = Value();
  }
  if (inputs == node.inputs()) return {};
  return emit(node.output_count(), text(node.domain(), node.domain().empty() ? "" : ".", node.op_type()), inputs,
              node.attributes());
}

/// Constant weights are packed once. A kernel packs others itself, each thread the part that it then reads.
Values pack_weights(Rule& rule) {
  const Value w = rule.input(w_input);
  const Value r = rule.input(r_input);
  const Value b = rule.input(b_input);
  if (rule.device() != "cpu" || !w.constant() || !r.constant() || (b && !b.constant())) return {};
  Recurrent node(rule);
  node.set({"hidden_size", r.size(2)});
  node.set({"input_size", w.size(2)});
  node.inputs.push_back(emit("ai.tenon.PackRecurrent", {w, r, b}, node.attributes));
  node.inputs[w_input] = node.inputs[r_input] = node.inputs[b_input] = Value();
  return node.emit();
}

Ints permutation(const Node& transpose) { return transpose ? transpose.attribute_or("perm", Ints()) : Ints(); }

/// The kernels copy X row by row anyway, and so take time and batch in either order.
Values absorb_input_transpose(Rule& rule) {
  const Node transpose = rule.input(x_input).producer("Transpose");
  if (rule.device() != "cpu" || permutation(transpose) != Ints{1, 0, 2} || has_backward(rule)) return {};
  Recurrent node(rule);
  node.inputs[x_input] = transpose.input(0);
  node.set({"x_batch_first", Axes(rule).x_time == 0});
  return node.emit();
}

/// The recurrent node whose Y this is, if nothing else reads it.
Node sole_source(Value y) {
  const Node node = y.producer();
  const bool recurrent =
      std::any_of(std::begin(forward_ops), std::end(forward_ops), [&](const char* op) { return node.is(op); });
  return recurrent && node.output(y_output) == y && y.used_once() && !has_backward(node) ? node : Node();
}

/// Replaces a node by one that writes its Y transposed by `perm`, and returns that Y.
Value write_transposed(const Node& source, Ints perm) {
  const Ints before = Axes(source).y_order;
  for (int64_t& axis : perm) axis = before[axis];
  Recurrent node(source);
  node.set({"y_perm", perm});
  const Values results = node.emit();
  replace(source.output(y_h_output), results[y_h_output]);
  replace(source.output(y_c_output), results[y_c_output]);
  return results[y_output];
}

/// Whether a Reshape of Y joins its last two axes and no others.
bool joins_last_axes(const Node& reshape) {
  const Value joined = reshape.output(0);
  const Value y = reshape.input(0);
  return joined.has_rank() && joined.rank() == 3 && joined.dim(0) == y.dim(0) && joined.dim(1) == y.dim(1);
}

/// They copy Y row by row too. Exporters put it in order with a Transpose, which for a model that has the batch first
/// follows a Squeeze of the one direction or a Reshape that joins the two.
Values absorb_output_transpose(Rule& rule) {
  if (rule.device() != "cpu") return {};
  const Ints perm = permutation(rule);
  if (const Node source = sole_source(rule.input(0))) {
    return perm.size() == 4 && perm[3] == 3 ? write_transposed(source, perm) : Values();
  }
  const Node between = rule.input(0).producer();
  if (perm != Ints{1, 0, 2} || !rule.input(0).used_once() || !(between.is("Squeeze") || between.is("Reshape")))
    return {};
  const Node source = sole_source(between.input(0));
  if (!source) return {};
  if (between.is("Reshape")) {
    if (!joins_last_axes(between)) return {};
    const Value y = write_transposed(source, {1, 0, 2, 3});
    return reshape(y, concat({shape_of(y, 0, 2), shape_of(y, 2, 3) * shape_of(y, 3)}));
  }
  const TensorView axes = between.input(1).constant();
  if (!axes || axes.ints() != Ints{1}) return {};
  return squeeze(write_transposed(source, {2, 1, 0, 3}), {1});
}

}  // namespace

TENON_OPS(pack) {
  for (const char* op : forward_ops) {
    pack.rewrite("absorb a Transpose of X", op, Stage::recognize, absorb_input_transpose);
    pack.rewrite("drop states of zeros", op, Stage::simplify, drop_zero_states);
    pack.rewrite("pack recurrent weights", op, Stage::layout, pack_weights);
  }
  pack.rewrite("drop states of zeros", "ai.tenon.RecurrentGrad", Stage::simplify, drop_zero_states);
  pack.rewrite("absorb a Transpose of Y", "Transpose", Stage::recognize, absorb_output_transpose);
}

}  // namespace tenon
