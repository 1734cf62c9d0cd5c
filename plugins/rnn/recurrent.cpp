// ONNX's LSTM, GRU and RNN, and the ops that stand in for them in training and with packed weights.
#include "plugins/rnn/recurrent.hpp"

#include "plugins/common/derivatives.hpp"
#include "plugins/rnn/sweep.hpp"

namespace tenon {
namespace {

constexpr TypeSet kernel_types = DType::float32 | DType::float64;

CellKind named_kind(const AttributeReader& node) { return cell_kind(node.attribute<std::string_view>("cell")); }

/// Checks W, R and B, and returns the sizes of the input and of the hidden state.
std::pair<Dim, Dim> check_weights(const Infer& c, const Cell& cell, int w, Dim inputs) {
  const int directions = direction_count(c);
  Dim hidden = c.dims(w + 1, "R", 3)[2];
  if (c.has_attribute("hidden_size")) {
    const auto stated = c.attribute<int64_t>("hidden_size");
    require(stated > 0, "hidden_size is ", stated, ", but must be positive");
    hidden = same(hidden, stated, "the last size of R and hidden_size");
  }
  require(!(hidden == 0), "R has the shape ", c.input(w + 1).dims(), ", but the hidden size must be positive");
  c.expect(w, "W", {directions, hidden * cell.gates(), inputs});
  c.expect(w + 1, "R", {directions, hidden * cell.gates(), hidden});
  c.expect(w + 2, "B", {directions, hidden * (2 * cell.gates())});
  return {c.dims(w, "W", 3)[2], hidden};
}

Dims packed_dims(const Cell& cell, int directions, Dim inputs, Dim hidden) {
  const Dim width = hidden.known() ? GateMatrices<float>::padded(hidden.raw()) : Dim();
  return {directions, ForwardWeights<float>::rows(cell, inputs, hidden), width};
}

/// The shapes of a node's results, from the inputs that all recurrent ops have.
struct Shapes {
  Shapes(const Infer& c, CellKind kind) {
    const Cell cell = read_cell(c, kind);
    const Axes axes(c);
    const int directions = direction_count(c);
    x = c.dims(x_input, "X", 3);
    const Dim batch = x[1 - axes.x_time];
    Dim hidden;
    require(!c.input(w_input) == !c.input(r_input), "W and R must be given together");
    if (c.input(w_input)) {
      hidden = check_weights(c, cell, w_input, x[2]).second;
    } else {
      hidden = c.attribute<int64_t>("hidden_size");
      const Dim inputs = same(x[2], c.attribute<int64_t>("input_size"), "the last sizes of X and W");
      c.expect(packed_input, "packed", packed_dims(cell, directions, inputs, hidden));
    }
    const Dims sizes = {x[axes.x_time], directions, batch, hidden};
    for (const int64_t axis : axes.y_order) y.push_back(sizes[axis]);
    state = axes.state_direction == 0 ? Dims{directions, batch, hidden} : Dims{batch, directions, hidden};
    c.expect(lengths_input, "sequence_lens", {batch});
    c.expect(initial_h_input, "initial_h", state);
    c.expect(initial_c_input, "initial_c", state);
    c.expect(p_input, "P", {directions, hidden * 3});
    require(kind == CellKind::lstm || (!c.input(initial_c_input) && !c.input(p_input)),
            "only an LSTM takes initial_c and P");
    const bool sized = all_known(x) && (!c.input(r_input) || c.input(r_input).has_shape());
    tape = {directions, sized ? Layer(c, kind).tape_size() : Dim()};
  }

  Dims x;
  Dims y;
  Dims state;
  Dims tape;
};

void forward_shape(Infer& c, CellKind kind) {
  require(!c.input(w_input) != !c.input(packed_input), "either W and R or packed weights are expected");
  const Shapes shapes(c, kind);
  c.set(y_output, shapes.y);
  c.set(y_h_output, shapes.state);
  c.set(y_c_output, kind == CellKind::lstm ? shapes.state : Dims{0});
  c.set(tape_output, shapes.tape);
}

void backward_shape(Infer& c) {
  const CellKind kind = named_kind(c);
  const Shapes shapes(c, kind);
  c.expect(tape_input, "tape", shapes.tape);
  c.expect(y_grad_input, "Y_grad", shapes.y);
  c.expect(y_h_grad_input, "Y_h_grad", shapes.state);
  c.expect(y_c_grad_input, "Y_c_grad", shapes.state);
  c.set(x_grad, Dims{direction_count(c)}.append(shapes.x));
  c.set(w_grad, c.dims(w_input, "W", 3));
  c.set(r_grad, c.dims(r_input, "R", 3));
  const Dim directions = direction_count(c);
  const Dim hidden = shapes.state[2];
  c.set(b_grad, {directions, c.dims(r_input, "R", 3)[1] * 2});
  c.set(initial_h_grad, shapes.state);
  c.set(initial_c_grad, kind == CellKind::lstm ? shapes.state : Dims{0});
  c.set(p_grad, {directions, c.input(p_input) ? hidden * 3 : Dim(0)});
}

void recurrent_gradient(Gradient& g) {
  require(!g.input(packed_input) && !g.output_grad(tape_output), "packed weights and the tape have no gradient");
  Recurrent node(g);
  // A node that has a tape already keeps its form, for the sake of those that read it.
  if (!has_backward(g)) node.set({"recompute", g.option<std::string>("recompute")});
  const Values forward = node.emit();
  for (int i = 0; i < g.output_count(); ++i) replace(g.output(i), forward[i]);

  node.inputs.append(
      {forward[tape_output], g.output_grad(y_output), g.output_grad(y_h_output), g.output_grad(y_c_output)});
  const Values grads = emit(p_grad + 1, "ai.tenon.RecurrentGrad", node.inputs, node.attributes);
  g.set(x_input, direction_count(g) == 1 ? squeeze(grads[x_grad], {0}) : reduce("ReduceSum", grads[x_grad], {0}));
  g.set(w_input, grads[w_grad]);
  g.set(r_input, grads[r_grad]);
  g.set(b_input, grads[b_grad]);
  g.set(initial_h_input, grads[initial_h_grad]);
  g.set(initial_c_input, grads[initial_c_grad]);
  g.set(p_input, grads[p_grad]);
}

// The formula computes the forward pass anew, so no gradient passes through the tape.
void recurrent_second_gradient(Gradient& g) {
  const Formula forward = [&](const Values& inputs) { return recurrent_formula(g, named_kind(g), inputs); };
  differentiate_as(g, [&](Values inputs) -> Values {
    inputs.resize(y_c_grad_input + 1);
    Values operands(inputs.begin(), inputs.begin() + tape_input);
    operands[x_input] = expand(operands[x_input], ints({direction_count(g), 1, 1, 1}));
    Values found = gradients_of(forward, operands, Values(inputs.begin() + y_grad_input, inputs.end()));
    found.erase(found.begin() + lengths_input);
    return found;
  });
  g.zero(tape_input);
}

template <class T>
Run pack_kernel(Prepare& p) {
  return [cell = read_cell(p, named_kind(p))](Call& call) {
    const TensorView packed = call.output(0);
    std::fill_n(packed.data<T>(), packed.count(), T{0});
    const int64_t hidden = call.input(1).size(2);
    for (int direction = 0; direction < packed.size(0); ++direction) {
      T* data = packed.data<T>() + direction * packed.shape().product(1);
      const ForwardWeights<T> weights(cell, call.input(0).size(2), hidden, data);
      for (int gate = 0; gate < cell.gates(); ++gate) {
        weights.pack(call.in<T>(0), call.in<T>(1), call.in<T>(2), direction, gate, {0, hidden});
      }
    }
  };
}

void pack_shape(Infer& c) {
  const Cell cell = read_cell(c, named_kind(c));
  const auto [inputs, hidden] = check_weights(c, cell, 0, Dim());
  c.set(0, packed_dims(cell, direction_count(c), inputs, hidden));
}

Op with_attributes(Op op) {
  return op.type("T", floats)
      .optional<int64_t>("hidden_size")
      .choice("direction", {"forward", "reverse", "bidirectional"})
      .optional<Strings>("activations")
      .optional<Floats>("activation_alpha")
      .optional<Floats>("activation_beta")
      .optional<float>("clip")
      .attribute("layout", 0);
}

Op with_inputs(Op op, bool cell_state, uint32_t weight_flags = 0) {
  op.input("X", "T")
      .input("W", "T", weight_flags)
      .input("R", "T", weight_flags)
      .input("B", "T", param::optional)
      .input("sequence_lens", integers, param::optional)
      .input("initial_h", "T", param::optional | param::setting);
  if (cell_state) op.input("initial_c", "T", param::optional | param::setting).input("P", "T", param::optional);
  return op;
}

Op with_outputs(Op op, bool cell_state) {
  op.output("Y", "T", param::optional).output("Y_h", "T", param::optional);
  return cell_state ? op.output("Y_c", "T", param::optional) : op;
}

Op internal_op(const Pack& pack, const char* op_type) {
  return with_attributes(pack.op("ai.tenon", op_type, 1))
      .choice("cell", {"LSTM", "GRU", "RNN"})
      .attribute("input_forget", 0)
      .attribute("linear_before_reset", 0)
      .choice("recompute", {"none", "cell_and_tanh", "full"})
      .attribute("bf16", 0)
      .optional<int64_t>("input_size")
      .optional<int64_t>("x_batch_first")
      .optional<Ints>("y_perm");
}

/// Gives its newest version.
Op define_onnx_op(const Pack& pack, const char* op_type, const char* doc) {
  const CellKind kind = cell_kind(op_type);
  const auto schema = [&](int since) {
    const bool lstm = kind == CellKind::lstm;
    const Op op = with_outputs(with_inputs(with_attributes(pack.op(op_type, since)), lstm), lstm)
                      .doc(doc)
                      .traits(trait::safe_in_bf16);
    if (kind == CellKind::gru) op.attribute("linear_before_reset", 0);
    return lstm ? op.attribute("input_forget", 0) : op;
  };
  // `output_sequence` only said whether Y is wanted.
  schema(1).attribute("output_sequence", 0).expansion([op_type](Rule& node) {
    return emit(node.output_count(), op_type, node.inputs(), node.attributes({"output_sequence"}));
  });
  return schema(7)
      .shape([kind](Infer& c) { forward_shape(c, kind); })
      .gradient(recurrent_gradient)
      .kernel(kernel_types, [kind](Prepare& p) { return forward_kernel(p, kind); });
}

}  // namespace

TENON_OPS(pack) {
  pack.option({"recompute", "none"}, {"none", "cell_and_tanh", "full"});

  define_onnx_op(pack, "LSTM", "A layer of long short-term memory over a batch of sequences.")
      .example(
          "[5, 3, 4], [2, 76, 4], [2, 76, 19], [2, 152], int32[3] in 0..5, [2, 3, 19], [2, 3, 19], [2, 57] -> 3 "
          "<direction = \"bidirectional\">");
  define_onnx_op(pack, "GRU", "A layer of gated recurrent units over a batch of sequences.")
      .example("[5, 3, 4], [1, 57, 4], [1, 57, 19], [1, 114] -> 2");
  define_onnx_op(pack, "RNN", "A plain recurrent layer over a batch of sequences: h = f(x W + h R + bias).")
      .example("[5, 3, 4], [1, 19, 4], [1, 19, 19] -> 2");

  with_outputs(with_inputs(internal_op(pack, "Recurrent"), true, param::optional), true)
      .doc("An LSTM, GRU or RNN that can take packed weights, and record a tape for RecurrentGrad.")
      .input("packed", "T", param::optional)
      .output("tape", "T", param::optional | param::opaque)
      .shape([](Infer& c) { forward_shape(c, named_kind(c)); })
      .gradient(recurrent_gradient)
      .kernel(kernel_types, [](Prepare& p) { return forward_kernel(p, named_kind(p)); })
      .example(
          "(float[3, 5, 4] x, float[1, 24, 4] w, float[1, 24, 6] r) "
          "=> (float[3, 5, 6] y) <int64[1] axes = {1}> { t = Transpose <perm = [1, 0, 2]> (x)  "
          "h = LSTM(t, w, r)  s = Squeeze(h, axes)  y = Transpose <perm = [1, 0, 2]> (s) }");

  const Op backward = with_inputs(internal_op(pack, "RecurrentGrad"), true)
                          .doc("The gradients of Recurrent's inputs; that of X has a part for each direction.")
                          .input("tape", "T")
                          .shape(backward_shape)
                          .gradient(recurrent_second_gradient)
                          .kernel(kernel_types, [](Prepare& p) { return backward_kernel(p, named_kind(p)); });
  for (const char* name : {"Y_grad", "Y_h_grad", "Y_c_grad"}) backward.input(name, "T", param::optional);
  for (const char* name : {"X_grad", "W_grad", "R_grad", "B_grad", "initial_h_grad", "initial_c_grad", "P_grad"}) {
    backward.output(name, "T", param::optional);
  }

  internal_op(pack, "PackRecurrent")
      .doc("W, R and B in the layout that Recurrent reads on this processor.")
      .input("W", "T")
      .input("R", "T")
      .input("B", "T", param::optional)
      .output("packed", "T")
      .shape(pack_shape)
      .kernel<float>(pack_kernel<float>)
      .kernel<double>(pack_kernel<double>)
      .example("[1, 76, 4], [1, 76, 19], [1, 152]");
}

}  // namespace tenon
