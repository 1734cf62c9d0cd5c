// What one time step computes besides its matrix products: the only part in which LSTM, GRU and RNN differ.
#pragma once

#include <array>
#include <cstdint>

namespace tenon {

enum class CellKind { rnn, gru, lstm };

struct ActivationFunction {
  enum Kind {
    sigmoid,
    tanh,
    relu,
    affine,
    leaky_relu,
    thresholded_relu,
    scaled_tanh,
    hard_sigmoid,
    elu,
    softsign,
    softplus
  };

  Kind kind = tanh;
  double alpha = 0;
  double beta = 0;
};

/// A step works on rows of slots, each slot a value for every hidden unit. A row of gates starts with a slot for each
/// gate, in ONNX's order. A row of state holds h and, for an LSTM, c.
struct Cell {
  /// How a gate takes part in the recurrent product.
  struct Recurrence {
    int phase;         // a phase needs all units of the one before
    int slot;          // takes the product: added to the gate's own slot, or alone in another
    bool reads_spare;  // multiplies the spare slot rather than h
  };

  /// A GRU's fourth slot holds h R + Rb of its candidate with linear_before_reset, and otherwise r * h.
  static constexpr int spare_slot = 3;
  /// In a row of gate gradients, the three slots from here on hold the terms of the peepholes' gradient.
  static constexpr int peephole_slot = 4;

  int gates() const { return kind == CellKind::lstm ? 4 : kind == CellKind::gru ? 3 : 1; }
  int gate_slots() const { return kind == CellKind::rnn ? 1 : 4; }
  int gradient_slots() const { return peepholes ? peephole_slot + 3 : gate_slots(); }
  int state_slots() const { return kind == CellKind::lstm ? 2 : 1; }
  int phases() const { return kind == CellKind::gru && !linear_before_reset ? 2 : 1; }

  Recurrence recurrence(int gate) const {
    if (kind != CellKind::gru || gate != 2) return {0, gate, false};
    return linear_before_reset ? Recurrence{0, spare_slot, false} : Recurrence{1, gate, true};
  }

  CellKind kind;
  bool linear_before_reset;
  bool input_forget;
  bool peepholes;
  double clip;                                                 // infinite if there is none
  std::array<std::array<ActivationFunction, 3>, 2> functions;  // ONNX's f, g and h for each direction
  bool usual;                                                  // the default functions, and no clip
  bool bf16;                                                   // products round their operands
};

template <class T>
struct Rows {
  T* operator[](int64_t row) const { return data + row * stride; }
  /// The rows that start at this row and column.
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }

  T* data = nullptr;
  int64_t stride = 0;
};

/// A block of one step: some of the batch's rows and some of the hidden units.
template <class T>
struct Step {
  const Cell& cell;
  int direction;
  int phase;
  int64_t rows;
  int64_t units;       // a whole number of vectors
  int64_t slot;        // from one slot to the next among gates, their gradients and peepholes
  int64_t state_slot;  // from h to c
  const T* peepholes;  // i, o, f
  Rows<T> gates;
  Rows<T> state;  // from the step before
};

/// Writes the next state. The gates hold their products on entry, and afterwards what the backward pass needs; with
/// `replay` they hold that already.
void step_forward(const Step<float>& step, Rows<float> next_state, bool replay);
void step_forward(const Step<double>& step, Rows<double> next_state, bool replay);

/// Writes the gradients of the gates' products, and turns the gradient of the next state into that of step.state, but
/// for what flows through the recurrent product. The phases run last to first.
void step_backward(const Step<float>& step, Rows<float> gate_grads, Rows<float> state_grads);
void step_backward(const Step<double>& step, Rows<double> gate_grads, Rows<double> state_grads);

}  // namespace tenon
