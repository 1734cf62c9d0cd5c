// A recurrent node as its kernels see it: the cell, the sizes, and how its tensors and work areas are laid out.
#pragma once

#include "plugins/rnn/cell.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// All recurrent ops start with the inputs of ONNX's LSTM.
enum Input {
  x_input,
  w_input,
  r_input,
  b_input,
  lengths_input,
  initial_h_input,
  initial_c_input,
  p_input,
  packed_input,               // of ai.tenon.Recurrent
  tape_input = packed_input,  // of ai.tenon.RecurrentGrad, as are the rest
  y_grad_input,
  y_h_grad_input,
  y_c_grad_input,
};
enum Output { y_output, y_h_output, y_c_output, tape_output };
enum GradientOutput { x_grad, w_grad, r_grad, b_grad, initial_h_grad, initial_c_grad, p_grad };

/// What the backward pass computes again, rather than find it on the tape.
enum class Recompute { none, cell_and_tanh, full };

/// "RNN", "GRU" or "LSTM".
CellKind cell_kind(std::string_view op_type);

/// Checks the attributes.
Cell read_cell(const AttributeReader& node, CellKind kind, bool peepholes);
inline Cell read_cell(const Signature& node, CellKind kind) {
  return read_cell(node, kind, static_cast<bool>(node.input(p_input)));
}
int direction_count(const AttributeReader& node);

/// Where a tensor keeps the features of a time step, a direction and a sequence.
struct StepStrides {
  int64_t at(int64_t t, int64_t d, int64_t b) const { return t * time + d * direction + b * batch; }

  int64_t time;
  int64_t direction;
  int64_t batch;
};

/// The axes on which tensors keep those three. Features are always last.
struct Axes {
  /// From ONNX's `layout`, and from what ai.tenon.Recurrent has absorbed of the Transposes around it.
  explicit Axes(const AttributeReader& node);

  int x_time;
  int state_direction;
  Ints y_order;  // Y is the Transpose with this `perm` of [time, direction, batch, hidden]
};

/// Slots are whole cache lines, and so whole vectors.
constexpr int64_t line_elements = 16;

/// An odd number of cache lines, so that a column's elements spread over all of the cache's sets.
constexpr int64_t row_stride(int64_t elements) { return (ceil_div(elements, line_elements) | 1) * line_elements; }

struct Layer {
  /// Needs all sizes to be known.
  Layer(const Signature& node, CellKind kind);

  bool is_reversed(int direction) const { return reverse || direction == 1; }

  /// The rows of a direction's part of the tape: its states or checkpoints, and then its gates.
  int64_t taped_states() const;
  int64_t taped_gates() const { return recompute == Recompute::full ? 0 : steps * batch; }
  int64_t tape_size() const;

  Cell cell;
  int directions;
  bool reverse;
  Recompute recompute;

  int64_t steps;
  int64_t batch;
  int64_t inputs;
  int64_t hidden;
  StepStrides x;
  StepStrides y;
  StepStrides state;

  int64_t slot;  // `hidden`, padded
  int64_t input_stride;
  int64_t gate_stride;
  int64_t gradient_stride;
  int64_t state_stride;

  int64_t chunk;    // steps whose inputs are projected, and whose weight gradients are summed, in one product
  int64_t segment;  // steps between the checkpoints from which states are recomputed; a multiple of `chunk`
};

}  // namespace tenon
