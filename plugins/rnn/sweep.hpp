// One thread's walk through the steps of one direction. It serves every cell, in inference and in both passes of
// training.
#pragma once

#include "plugins/rnn/products.hpp"
#include "plugins/rnn/weights.hpp"

namespace tenon {

/// The work areas of the forward steps. Each direction has its own, as has each thread of `inputs`.
template <class T>
struct SweepScratch {
  /// `projects` is false for a backward pass that finds the gates on the tape.
  SweepScratch(Prepare& p, const Layer& layer, const Split& split, bool projects);

  Scratch<int64_t> schedule;
  Scratch<T> weights;  // unless the node has them packed
  Scratch<T> peepholes;
  Scratch<T> inputs;
};

template <class T>
struct Sweep {
  Sweep(const Call& call, const Layer& layer, const Schedule& schedule, const Share& share, int direction,
        const SweepScratch<T>& scratch);

  /// Packs this thread's part of the weights into the scratch, unless it is given them.
  void use_weights(const T* packed);

  /// Copies this thread's peepholes, laid out as its gates are.
  void load_peepholes() const;

  /// The direction's part of a tape.
  Rows<T> taped_states(T* tape) const { return {tape + direction * layer.tape_size(), layer.state_stride}; }
  Rows<T> taped_gates(T* tape) const { return {taped_states(tape)[layer.taped_states()], layer.gate_stride}; }
  Rows<T> checkpoint(T* tape, int64_t step) const {
    return taped_states(tape).from(step / layer.segment * layer.batch);
  }

  /// This thread's rows among those that run at a step.
  Interval rows(int64_t step) const { return share.rows.below(schedule.rows(step)); }
  /// Where a row of a step lies in a tensor.
  int64_t place(const StepStrides& tensor, int64_t step, int64_t row) const {
    return tensor.at(schedule.time(step, row, layer.is_reversed(direction)), direction, schedule.sequence(row));
  }
  Step<T> block(int64_t step, int phase) const;
  Rows<T> own_gates(int64_t step) const { return own(gates.at(schedule, step)).from(0, -gate_units.begin); }
  /// This thread's block of a step's rows.
  Rows<T> own(Rows<T> all) const { return all.from(share.rows.begin, share.units.begin); }

  /// Copies this thread's block of states from the inputs at `first` and after it, which may be absent, or to such
  /// outputs.
  void read_states(int first, Rows<T> to) const;
  void write_states(Rows<T> from, Interval rows, int first) const;
  void copy_states(Rows<T> from, Interval rows, Rows<T> to) const;
  /// Zeroes some features of this thread's sequences past their ends.
  void zero_padding(T* tensor, const StepStrides& placement, Interval features) const;

  /// Copies some rows of these steps of X to `inputs`, one after the other, and returns their number.
  int64_t gather_inputs(Interval steps, Interval some_rows) const;
  /// Starts the gates of up to a chunk of steps as x W + bias.
  void project(Interval steps) const;
  /// Completes a step's gates and computes the next state, which other threads may read after share.meet_units().
  void advance(int64_t step) const;
  /// Computes the next state from gates that are complete.
  void replay(int64_t step) const;

  /// Rows of up to that many steps times packed weights. The choice of kernel must not depend on the thread's share.
  void multiply(Product<T> product, int64_t step, int64_t steps = 1) const {
    product.bf16 = layer.cell.bf16;
    if (has_few_rows(steps * layer.batch, product.k) && !product.bf16) return multiply_few_rows(product, step % 2 == 1);
    multiply_serial(product);
  }

  /// Whether h is known to be 0 before this step.
  bool starts_from_zero(int64_t step) const { return step == 0 && !call.input(initial_h_input); }

  const Call& call;
  const Layer& layer;
  const Schedule& schedule;
  const Share& share;
  int direction;
  Interval units;  // this thread's, without the padding
  T* packed_weights;
  T* peepholes;
  Rows<T> inputs;
  Ring<T> gates;
  Interval gate_units;  // those that a slot of `gates` holds: all, or only this thread's
  Ring<T> states;       // a step's rows hold the state that it starts from
};

/// The kernels of the forward ops and of ai.tenon.RecurrentGrad.
Run forward_kernel(Prepare& p, CellKind kind);
Run backward_kernel(Prepare& p, CellKind kind);

}  // namespace tenon
