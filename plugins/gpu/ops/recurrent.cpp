// LSTM, GRU and RNN. All inputs are projected in one product, and each weight's gradient is one too; between them, a
// time step is one launch. kernels/recurrent.cl describes the work areas.
#include <strings.h>

#include <cmath>

#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

// clang-format off
enum Input {
  x_input, w_input, r_input, b_input, lengths_input, initial_h_input, initial_c_input, p_input, tape_input,
  y_grad_input, y_h_grad_input, y_c_grad_input
};
// clang-format on
enum Output { y_output, y_h_output, y_c_output, tape_output };
enum GradientOutput { x_grad, w_grad, r_grad, b_grad, initial_h_grad, initial_c_grad, p_grad };
enum GateCount { rnn_gates = 1, gru_gates = 3, lstm_gates = 4 };

struct KnownActivation {
  const char* name;
  Activation defaults;
  int parameters;  // 1 if it takes an alpha, and 2 if a beta too
};

constexpr KnownActivation known_activations[] = {
    {"Sigmoid", {activation_sigmoid}, 0},
    {"Tanh", {activation_tanh, 1, 1}, 0},
    {"Relu", {activation_relu}, 0},
    {"Affine", {activation_affine, 1, 0}, 2},
    {"LeakyRelu", {activation_leaky_relu, 0.01}, 1},
    {"ThresholdedRelu", {activation_thresholded_relu, 1}, 1},
    {"ScaledTanh", {activation_scaled_tanh, 1, 1}, 2},
    {"HardSigmoid", {activation_hard_sigmoid, 0.2, 0.5}, 2},
    {"Elu", {activation_elu, 1}, 1},
    {"Softsign", {activation_softsign}, 0},
    {"Softplus", {activation_softplus}, 0},
};

/// The shape rule has checked the names and their number.
void read_activations(const AttributeReader& node, Layer& layer) {
  const int each = std::max(layer.gates - 1, 1);
  const Strings names = node.attribute_or("activations", Strings());
  const Floats alphas = node.attribute_or("activation_alpha", Floats());
  const Floats betas = node.attribute_or("activation_beta", Floats());
  auto alpha = alphas.begin();
  auto beta = betas.begin();
  for (int i = 0; i < each * layer.directions; ++i) {
    const char* name = !names.empty() ? names[i].c_str() : each > 1 && i % each == 0 ? "Sigmoid" : "Tanh";
    for (const KnownActivation& known : known_activations) {
      if (strcasecmp(known.name, name) != 0) continue;
      Activation& activation = layer.activations[i / each][i % each] = known.defaults;
      if (known.parameters > 0 && alpha != alphas.end()) activation.alpha = *alpha++;
      if (known.parameters > 1 && beta != betas.end()) activation.beta = *beta++;
    }
  }
}

/// `order` says which of time, direction and batch each of the first three axes is.
Placement place(const Layer& layer, const Ints& order) {
  const int sizes[] = {layer.steps, layer.directions, layer.batch};
  int strides[3] = {};
  int64_t stride = layer.hidden;
  for (int axis = 2; axis >= 0; stride *= sizes[order[axis--]]) strides[order[axis]] = narrow(stride);
  return {strides[0], strides[1], strides[2]};
}

Layer read_layer(const Prepare& p) {
  const bool batch_first = p.attribute<int64_t>("layout") == 1;
  const int x_time = p.attribute_or("x_batch_first", batch_first) ? 1 : 0;
  const Shape r = p.input(r_input).shape();
  Layer layer{.steps = narrow(p.input(x_input).size(x_time)),
              .batch = narrow(p.input(x_input).size(1 - x_time)),
              .hidden = narrow(r[2]),
              .gates = narrow(r[1] / r[2]),
              .directions = narrow(r[0]),
              .reverse = p.attribute<std::string_view>("direction") == "reverse" ? 1 : 0,
              .input_forget = p.attribute_or("input_forget", 0),
              .linear_before_reset = p.attribute_or("linear_before_reset", 0),
              .lengths_type = p.input(lengths_input) ? static_cast<int>(p.input(lengths_input).dtype()) : 0,
              .clip = p.attribute_or<double>("clip", INFINITY)};
  layer.rows = {x_time == 0 ? layer.batch : 1, narrow(int64_t{layer.steps} * layer.batch),
                x_time == 0 ? 1 : layer.steps};
  layer.y = place(layer, p.attribute_or("y_perm", batch_first ? Ints{2, 0, 1} : Ints{0, 1, 2}));
  layer.state = place(layer, batch_first ? Ints{0, 2, 1} : Ints{0, 1, 2});
  layer.state.time = 0;
  read_activations(p, layer);
  return layer;
}

/// What both passes know of a node.
struct Sizes {
  explicit Sizes(const Prepare& p)
      : layer(read_layer(p)),
        dtype(p.input(x_input).dtype()),
        inputs(p.input(x_input).size(2)),
        rows(layer.rows.direction),
        hidden(layer.hidden),
        width(hidden * layer.gates),
        state(int64_t{layer.directions} * layer.batch * hidden),
        gates(layer.directions * rows * width),
        states(layer.directions * rows * hidden + state),
        extra(layer.gates == lstm_gates  ? states
              : layer.gates == gru_gates ? states - state
                                         : 0),
        groups(layer.directions * ceil_div(layer.batch, STEP_ROW_BYTES / size_of(dtype)) *
               ceil_div(hidden, STEP_UNITS)),
        phases(layer.gates == gru_gates && layer.linear_before_reset == 0 ? 2 : 1),
        cell(layer.gates == lstm_gates  ? "lstm"
             : layer.gates == gru_gates ? "gru"
                                        : "rnn") {}

  int64_t tape() const { return gates + states + extra; }

  Layer layer;
  DType dtype;
  int64_t inputs;
  int64_t rows;  // of one direction
  int64_t hidden;
  int64_t width;                 // of a row of gates
  int64_t state;                 // the elements of initial_h
  int64_t gates, states, extra;  // the elements of the tape's parts
  int64_t groups;                // of a time step
  int phases;
  const char* cell;
};

struct Tape {
  Tape(const Sizes& s, Array start) : gates(start), hs(gates + s.gates), extra(s.extra > 0 ? hs + s.states : Array()) {}

  Array gates;
  Array hs;
  Array extra;  // an LSTM's cs, or a GRU's spare
};

/// Any other mode makes the tape too small, and the backward pass sweeps forwards again.
bool keeps_tape(const Prepare& p, TypeView tape, const Sizes& s) {
  if (!tape || p.attribute<std::string_view>("recompute") != "none") return false;
  require(tape.count() >= s.tape(), "the tape has ", tape.count(), " elements, but ", s.tape(), " are needed");
  return true;
}

class Sweep {
 public:
  Sweep(const Prepare& p, const Sizes& s)
      : s_(s),
        project_(
            p, s.dtype,
            {s.rows, s.width, s.inputs, {false, s.inputs}, {true, s.inputs, s.width * s.inputs}, s.layer.directions}),
        copy_state_(p, "copy_state", s.dtype),
        step_(p, text(s.cell, "_step"), s.dtype) {}

  void operator()(const Call& call, const Tape& tape, Array y = {}, Array y_h = {}, Array y_c = {}) const {
    const Array cs = s_.layer.gates == lstm_gates ? tape.extra : Array();
    project_(call.input(x_input), call.input(w_input), tape.gates);
    copy_state_.items(s_.state,
                      {s_.layer, false, call.input(initial_h_input), call.input(initial_c_input), tape.hs, cs});
    for (int order = 0; order < s_.layer.steps; ++order) {
      for (int phase = 0; phase < s_.phases; ++phase) {
        step_.groups(s_.groups, {s_.layer, order, phase, call.input(r_input), call.input(b_input),
                                 call.input(lengths_input), call.input(p_input), tape.gates, tape.hs, tape.extra, y});
      }
    }
    if (y_h || y_c) copy_state_.items(s_.state, {s_.layer, true, y_h, y_c, tape.hs, cs});
  }

 private:
  Sizes s_;
  Multiply project_;
  Kernel copy_state_, step_;
};

Run prepare_forward(Prepare& p) {
  const Sizes s(p);
  const bool taped = keeps_tape(p, p.output(tape_output), s);
  return [s, taped, sweep = Sweep(p, s), own_tape = Workspace(p, s.dtype, taped ? 0 : s.tape())](Call& call) {
    const Tape tape(s, taped ? call.output(tape_output) : own_tape(call));
    sweep(call, tape, call.output(y_output), call.output(y_h_output), call.output(y_c_output));
  };
}

class Backward {
 public:
  explicit Backward(const Prepare& p)
      : s_(p),
        taped_(keeps_tape(p, p.input(tape_input), s_)),
        is_linear_gru_(s_.layer.gates == gru_gates && s_.phases == 1),
        own_tape_(p, s_.dtype, taped_ ? 0 : s_.tape()),
        transposed_r_(p, s_.dtype, p.input(r_input).count()),
        dh_(p, s_.dtype, s_.state),
        dc_(p, s_.dtype, s_.state),
        dx_(p, s_.dtype, s_.gates),
        second_(p, s_.dtype, is_linear_gru_ || p.input(p_input) ? s_.gates : 0),
        sweep_(p, s_),
        step_(p, text(s_.cell, "_step_back"), s_.dtype),
        copy_state_(p, s_.state),
        transpose_(p, {s_.layer.directions * s_.layer.gates, s_.hidden, s_.hidden},
                   {s_.hidden * s_.hidden, s_.hidden, 1}, {s_.hidden * s_.hidden, 1, s_.hidden}),
        to_x_(p, s_.dtype, {s_.rows, s_.inputs, s_.width, {false, s_.width}, {false, s_.inputs}}),
        to_w_(weight_product(p, s_.width, s_.inputs)),
        to_r_(weight_product(p, s_.width - spare_width(), s_.hidden)),
        to_r_by_spare_(weight_product(p, spare_width(), s_.hidden)),
        to_bias_(column_sums(p, s_.width)),
        to_peepholes_(column_sums(p, p.input(p_input) ? 3 * s_.hidden : 0)) {}

  void operator()(Call& call) const {
    const Tape tape(s_, taped_ ? call.input(tape_input) : own_tape_(call));
    if (!taped_) sweep_(call, tape);
    sweep_back(call, tape);
    for (int direction = 0; direction < s_.layer.directions; ++direction) sum_over_time(call, tape, direction);
  }

 private:
  /// Of the gates whose recurrent product reads r h instead of h.
  int64_t spare_width() const { return s_.phases == 2 ? s_.hidden : 0; }

  /// Of some columns of the gates' gradients with rows of `features`.
  Multiply weight_product(const Prepare& p, int64_t columns, int64_t features) const {
    return {p, s_.dtype, {columns, features, s_.rows, {true, s_.width}, {false, features}}};
  }

  Reduction column_sums(const Prepare& p, int64_t columns) const {
    return {p, s_.dtype, combine_add, {s_.rows, columns}, {s_.width, 1}, {1, columns}};
  }

  void sweep_back(const Call& call, const Tape& tape) const {
    const bool is_lstm = s_.layer.gates == lstm_gates;
    const Array dh = call.output(initial_h_grad) ? call.output(initial_h_grad) : dh_(call);
    const Array dc = is_lstm && call.output(initial_c_grad) ? call.output(initial_c_grad) : dc_(call);
    const Array second = second_(call) ? second_(call) : dx_(call);
    copy_state_(dh, call.input(y_h_grad_input));
    if (is_lstm) copy_state_(dc, call.input(y_c_grad_input));
    transpose_(transposed_r_(call), call.input(r_input));
    const bool needs_initial = call.output(initial_h_grad) || call.output(initial_c_grad);
    for (int order = s_.layer.steps - 1; order >= (needs_initial ? -1 : 0); --order) {
      for (int phase = 0; phase < (order < 0 ? 1 : s_.phases); ++phase) {
        step_.groups(s_.groups,
                     {s_.layer, order, phase, transposed_r_(call), call.input(lengths_input), call.input(p_input),
                      tape.gates, tape.hs, tape.extra, call.input(y_grad_input), dh, dc, dx_(call), second});
      }
    }
  }

  void sum_over_time(const Call& call, const Tape& tape, int direction) const {
    const auto part = [&](int output) {
      const TensorView whole = call.output(output);
      return whole ? Array(whole) + direction * whole.shape().product(1) : Array();
    };
    const Array dx = dx_(call) + direction * s_.rows * s_.width;
    const Array second = second_(call) + direction * s_.rows * s_.width;
    const Array dr = is_linear_gru_ ? second : dx;
    const int64_t first_state = direction * s_.rows * s_.hidden;
    if (part(x_grad)) to_x_(dx, Array(call.input(w_input)) + direction * s_.width * s_.inputs, part(x_grad));
    if (part(w_grad)) to_w_(dx, call.input(x_input), part(w_grad));
    if (part(r_grad)) {
      const int64_t by_state = s_.width - spare_width();
      to_r_(dr, tape.hs + first_state, part(r_grad));
      to_r_by_spare_(dr + by_state, tape.extra + first_state, part(r_grad) + by_state * s_.hidden);
    }
    if (part(b_grad)) {
      to_bias_(call, part(b_grad), dx);
      to_bias_(call, part(b_grad) + s_.width, dr);
    }
    if (part(p_grad)) to_peepholes_(call, part(p_grad), second);
  }

  Sizes s_;
  bool taped_, is_linear_gru_;
  Workspace own_tape_, transposed_r_, dh_, dc_, dx_;
  Workspace second_;  // a linear GRU's dr, or the terms of the peepholes' gradient
  Sweep sweep_;
  Kernel step_;
  BoxCopy copy_state_, transpose_;
  Multiply to_x_, to_w_, to_r_, to_r_by_spare_;
  Reduction to_bias_, to_peepholes_;
};

/// Weights that are packed for the CPU stay there.
bool has_plain_weights(const Node& node) { return static_cast<bool>(node.input(w_input)); }

}  // namespace

TENON_OPS(pack) {
  for (const char* op : {"LSTM", "GRU", "RNN", "ai.tenon.Recurrent"}) {
    add_kernel(pack, op, reals, prepare_forward, {}, has_plain_weights);
  }
  add_kernel(pack, "ai.tenon.RecurrentGrad", reals, [](Prepare& p) -> Run { return Backward(p); });
}

}  // namespace tenon::gpu
