// The recurrent layers in standard ops, with the equations of cell.cpp.
#include <cmath>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/rnn/recurrent.hpp"

namespace tenon {
namespace {

Value activate(const ActivationFunction& f, Value x) {
  switch (f.kind) {
    case ActivationFunction::sigmoid: return emit("Sigmoid", {x});
    case ActivationFunction::tanh: return emit("Tanh", {x});
    case ActivationFunction::relu: return emit("Relu", {x});
    case ActivationFunction::affine: return f.alpha * x + f.beta;
    case ActivationFunction::leaky_relu: return emit("LeakyRelu", {x}, {{"alpha", f.alpha}});
    case ActivationFunction::thresholded_relu: return where(x < f.alpha, 0, x);
    case ActivationFunction::scaled_tanh: return f.alpha * emit("Tanh", {f.beta * x});
    case ActivationFunction::hard_sigmoid: return emit("HardSigmoid", {x}, {{"alpha", f.alpha}, {"beta", f.beta}});
    case ActivationFunction::elu: return emit("Elu", {x}, {{"alpha", f.alpha}});
    case ActivationFunction::softsign: return emit("Softsign", {x});
    case ActivationFunction::softplus: break;
  }
  return emit("Softplus", {x});
}

/// x in equal parts along its last axis.
Values parts_of(Value x, int count) { return emit(count, "Split", {x}, {{"axis", -1}, {"num_outputs", count}}); }

/// One direction of a layer. Its tensors have the time first, and then the batch.
class Direction {
 public:
  Direction(const Cell& cell, int direction, const Values& inputs)
      : cell_(cell), functions_(cell.functions[direction]) {
    const auto own = [&](Input i) { return gather(inputs[i], scalar(DType::int64, direction)); };
    w_ = transpose(own(w_input), {1, 0});
    r_ = transpose(own(r_input), {1, 0});
    biases_ = inputs[b_input] ? parts_of(own(b_input), 2) : Values(2, expand(scalar(r_.dtype(), 0), shape_of(r_, 1)));
    if (cell.peepholes) peepholes_ = parts_of(own(p_input), 3);
  }

  /// The last states, and then h after each step. `running` is [time, batch, 1], and says which sequences have a step.
  Values sweep(Value x, Value running, const Values& initial, bool reversed) const {
    const Value projected = emit("MatMul", {where(running, x, 0), w_}) + biases_[0];
    const Type matrix{x.dtype(), unknown_dims(2)};
    std::vector<Type> types(initial.size() + 1, matrix);
    types.push_back({DType::boolean, unknown_dims(2)});
    const Body body = make_body(types, [&](const Values& given) {
      const Value runs = given.back();
      Values states = step(given[initial.size()], given);
      // The reshape shows that a state keeps its shape, which lets the Loop's states be stacked.
      for (size_t i = 0; i < states.size(); ++i)
        states[i] = reshape(where(runs, states[i], given[i]), shape_of(given[i]));
      return states.append(where(runs, states[0], 0));
    });
    const int64_t order = reversed ? 1 : 0;
    return emit(body.output_count(), "Scan", Values(initial).append({projected, running}),
                {{"body", body},
                 {"num_scan_inputs", 2},
                 {"scan_input_directions", Ints{order, order}},
                 {"scan_output_directions", Ints{order}}});
  }

 private:
  /// ONNX's f or g, with `clip`.
  Value function(int which, Value x) const {
    if (std::isfinite(cell_.clip)) x = emit("Clip", {x, scalar(x.dtype(), -cell_.clip), scalar(x.dtype(), cell_.clip)});
    return activate(functions_[which], x);
  }

  Value recur(Value h) const { return emit("MatMul", {h, r_}) + biases_[1]; }

  Values step(Value projected, const Values& states) const {
    if (cell_.kind == CellKind::lstm) return lstm(projected, states[0], states[1]);
    if (cell_.kind == CellKind::gru) return gru(projected, states[0]);
    return function(0, projected + recur(states[0]));
  }

  Value gru(Value projected, Value h) const {
    const Values from_x = parts_of(projected, 3);
    const Values from_h = parts_of(recur(h), 3);
    const Value update = function(0, from_x[0] + from_h[0]);
    const Value reset = function(0, from_x[1] + from_h[1]);
    const Value recurrent = cell_.linear_before_reset ? reset * from_h[2] : parts_of(recur(reset * h), 3)[2];
    const Value candidate = function(1, from_x[2] + recurrent);
    return candidate + update * (h - candidate);
  }

  Values lstm(Value projected, Value h, Value c) const {
    enum Gate { input_gate, output_gate, forget_gate, candidate_gate };
    const Values products = parts_of(projected + recur(h), 4);
    const auto gate = [&](Gate i, Value seen) {
      return function(0, cell_.peepholes ? products[i] + peepholes_[i] * seen : products[i]);
    };
    const Value input = gate(input_gate, c);
    const Value forget = cell_.input_forget ? 1 - input : gate(forget_gate, c);
    const Value next_c = forget * c + input * function(1, products[candidate_gate]);
    return {gate(output_gate, next_c) * activate(functions_[2], next_c), next_c};
  }

  Cell cell_;
  std::array<ActivationFunction, 3> functions_;
  Value w_, r_;       // transposed
  Values biases_;     // of the input's product, and of the recurrent one
  Values peepholes_;  // i, o, f
};

}  // namespace

Values recurrent_formula(const AttributeReader& node, CellKind kind, const Values& inputs) {
  const Cell cell = read_cell(node, kind, static_cast<bool>(inputs[p_input]));
  const Axes axes(node);
  const Value xs = axes.x_time == 0 ? inputs[x_input] : transpose(inputs[x_input], {0, 2, 1, 3});
  const Value steps = axis_size(xs, 1);
  const Value lengths = inputs[lengths_input] ? cast(inputs[lengths_input], DType::int64) : steps;
  const Value running = along_axis(iota(steps), 2) < along_axis(lengths, 1);
  const Value zeros = expand(scalar(xs.dtype(), 0), concat({axis_size(xs, 2), axis_size(inputs[r_input], 2)}));

  const int states = cell.state_slots();
  std::vector<Values> parts(1 + states);  // of Y, Y_h and Y_c, one from each direction
  for (int direction = 0; direction < direction_count(node); ++direction) {
    const Value number = scalar(DType::int64, direction);
    Values initial;
    for (int i = 0; i < states; ++i) {
      const Value given = inputs[initial_h_input + i];
      initial.push_back(given ? gather(given, number, axes.state_direction) : zeros);
    }
    const bool reversed = direction == 1 || node.attribute<std::string_view>("direction") == "reverse";
    const Values results = Direction(cell, direction, inputs).sweep(gather(xs, number), running, initial, reversed);
    parts[y_output].push_back(unsqueeze(results[states], {1}));
    for (int i = 0; i < states; ++i) parts[y_h_output + i].push_back(unsqueeze(results[i], {axes.state_direction}));
  }
  Values outputs = transpose(concat(parts[y_output], 1), axes.y_order);
  for (int i = 0; i < states; ++i) outputs.push_back(concat(parts[y_h_output + i], axes.state_direction));
  return outputs;
}

}  // namespace tenon
