// The backward pass. It goes through the steps a chunk at a time, last to first: the gates' gradients step by step,
// and then those of the weights and of X as products over the whole chunk.
#include "plugins/rnn/sweep.hpp"

namespace tenon {
namespace {

/// Scratch that holds one area for each direction, or for each thread.
template <class T>
struct Areas {
  Areas(Prepare& p, int64_t count, int64_t size)
      : size(round_up(size, line_elements)), scratch(p.scratch<T>(count * this->size)) {}

  T* operator()(const Call& call, int64_t index) const { return scratch(call) + index * size; }

  int64_t size;
  Scratch<T> scratch;
};

template <class T>
struct BackwardScratch {
  BackwardScratch(Prepare& p, const Layer& layer, const Split& split)
      : chunk_rows(layer.chunk * layer.batch),
        segment_rows(std::min(layer.segment, layer.steps) * layer.batch),
        x_grad_width(p.output(x_grad) ? GateMatrices<T>::padded(layer.inputs) : 0),
        sweep(p, layer, split, layer.recompute == Recompute::full),
        gates(p, layer.directions, layer.recompute == Recompute::full ? segment_rows * layer.gate_stride : 0),
        states(p, layer.directions,
               layer.recompute != Recompute::none ? (segment_rows + layer.batch) * layer.state_stride : 0),
        gate_grads(p, layer.directions, chunk_rows * layer.gradient_stride),
        state_grads(p, layer.directions, layer.batch * layer.state_stride),
        input_weights(p, layer.directions, layer.cell.gates() * layer.hidden * x_grad_width),
        recurrent_weights(p, layer.directions,
                          layer.cell.gates() * layer.hidden * GateMatrices<T>::padded(layer.hidden)),
        packed_inputs(p, split.threads(), packed_size(chunk_rows, layer.inputs)),
        packed_states(p, split.threads(), packed_size(chunk_rows, layer.hidden)) {}

  int64_t chunk_rows;
  int64_t segment_rows;
  int64_t x_grad_width;
  SweepScratch<T> sweep;
  Areas<T> gates;
  Areas<T> states;
  Areas<T> gate_grads;
  Areas<T> state_grads;
  Areas<T> input_weights;
  Areas<T> recurrent_weights;
  Areas<T> packed_inputs;
  Areas<T> packed_states;
};

/// One thread's part of one direction.
template <class T>
class BackwardSweep : Sweep<T> {
  using Base = Sweep<T>;
  using Base::call, Base::layer, Base::schedule, Base::share, Base::direction, Base::units, Base::inputs;
  using Base::gates, Base::states, Base::own;

 public:
  BackwardSweep(const Base& sweep, const BackwardScratch<T>& scratch)
      : Base(sweep),
        cell_(layer.cell),
        // Only a recomputed segment is written.
        tape_(const_cast<T*>(sweep.call.template in<T>(tape_input))),
        summed_units_(units.part(share.row_part, share.split.rows)),
        gate_grads_{{scratch.gate_grads(call, direction), layer.gradient_stride}, layer.chunk},
        state_grads_{scratch.state_grads(call, direction), layer.state_stride},
        input_weights_{scratch.input_weights(call, direction), layer.hidden, layer.inputs, cell_.bf16},
        recurrent_weights_{scratch.recurrent_weights(call, direction), layer.hidden, layer.hidden, cell_.bf16},
        packed_inputs_(scratch.packed_inputs(call, share.team.index)),
        packed_states_(scratch.packed_states(call, share.team.index)) {
    gates = {this->taped_gates(tape_), layer.steps + 1};
    states = {this->taped_states(tape_), layer.steps + 1};
    if (layer.recompute != Recompute::none) {
      states = {{scratch.states(call, direction), layer.state_stride}, layer.segment + 1};
    }
    if (layer.recompute == Recompute::full) {
      gates = {{scratch.gates(call, direction), layer.gate_stride}, layer.segment};
      this->use_weights(nullptr);
    }
  }

  void run() {
    pack_weights();
    this->load_peepholes();
    zero_weight_gradients();
    this->read_states(y_h_grad_input, state_grads_);
    for (int64_t index = ceil_div(schedule.steps(), layer.chunk) - 1; index >= 0; --index) {
      const Interval chunk = Interval{index * layer.chunk, (index + 1) * layer.chunk}.below(schedule.steps());
      const bool ends_segment = chunk.end % layer.segment == 0 || chunk.end == schedule.steps();
      if (ends_segment && layer.recompute != Recompute::none) {
        recompute({chunk.begin / layer.segment * layer.segment, chunk.end});
      }
      for (int64_t step = chunk.end - 1; step >= chunk.begin; --step) retreat(step);
      share.meet_rows();
      add_weight_gradients(chunk);
      if (output(x_grad) != nullptr) write_input_gradient(chunk);
      share.meet();
    }
    this->write_states(state_grads_, share.rows, initial_h_grad);
    if (output(x_grad) != nullptr && share.units.begin == 0 && share.units.size() > 0) {
      this->zero_padding(output(x_grad), layer.x, {0, layer.inputs});
    }
  }

 private:
  T* output(int index) const { return call.template out<T>(index); }
  /// The first of a gate's rows in W and R.
  int64_t first_row(int gate) const { return (direction * cell_.gates() + gate) * layer.hidden; }

  void pack_weights() const {
    for (int gate = 0; gate < cell_.gates(); ++gate) {
      if (gate % share.split.rows == share.row_part) {
        const T* r = call.template in<T>(r_input) + first_row(gate) * layer.hidden;
        recurrent_weights_.pack(gate, {r, layer.hidden}, share.units);
      }
      if (gate % share.peers() == share.peer && output(x_grad) != nullptr) {
        const T* w = call.template in<T>(w_input) + first_row(gate) * layer.inputs;
        input_weights_.pack(gate, {w, layer.inputs}, {0, layer.inputs});
      }
    }
    share.meet_rows();
  }

  /// This thread's rows of a weight gradient that has `blocks` blocks of `hidden` rows for each direction.
  T* weight_rows(int index, int blocks, int block, int64_t width) const {
    return output(index) + ((direction * blocks + block) * layer.hidden + summed_units_.begin) * width;
  }

  void zero_weight_gradients() const {
    const auto zero = [&](int index, int blocks, int64_t width) {
      for (int block = 0; block < blocks && output(index) != nullptr; ++block) {
        std::fill_n(weight_rows(index, blocks, block, width), summed_units_.size() * width, T{0});
      }
    };
    zero(w_grad, cell_.gates(), layer.inputs);
    zero(r_grad, cell_.gates(), layer.hidden);
    zero(b_grad, 2 * cell_.gates(), 1);
    if (cell_.peepholes) zero(p_grad, 3, 1);
  }

  /// Restores what the tape lacks of a segment, from its checkpoint.
  void recompute(Interval segment) {
    states.origin = segment.begin;
    this->copy_states(this->checkpoint(tape_, segment.begin), this->rows(segment.begin), states.rows);
    for (int64_t step = segment.begin; step < segment.end; ++step) {
      share.meet_units(schedule);
      if (layer.recompute == Recompute::cell_and_tanh) {
        this->replay(step);
        continue;
      }
      if (step % layer.chunk == 0) this->project(Interval{step, step + layer.chunk}.below(segment.end));
      this->advance(step);
    }
  }

  void add_output_gradient(int64_t step) const {
    const T* y_grad = call.template in<T>(y_grad_input);
    const Interval rows = this->rows(step);
    for (int64_t row = rows.begin; row < rows.end && y_grad != nullptr; ++row) {
      const T* given = y_grad + this->place(layer.y, step, row);
      T* h_grad = state_grads_[row];
      for (int64_t u = units.begin; u < units.end; ++u) h_grad[u] += given[u];
    }
  }

  /// Finds a step's gate gradients, and takes the state's gradient back to before the step.
  void retreat(int64_t step) const {
    add_output_gradient(step);
    const Rows<T> grads = gate_grads_.at(schedule, step);
    for (int phase = cell_.phases() - 1; phase >= 0; --phase) {
      const Step<T> current = this->block(step, phase);
      step_backward(current, own(grads), own(state_grads_));
      share.meet_units(schedule);
      if (step == 0 && phase == 0 && output(initial_h_grad) == nullptr) return;
      for (int gate = 0; gate < cell_.gates(); ++gate) {
        const Cell::Recurrence recurrence = cell_.recurrence(gate);
        if (recurrence.phase != phase) continue;
        const Rows<T> source =
            own(recurrence.reads_spare ? grads.from(0, Cell::spare_slot * layer.slot) : state_grads_);
        this->multiply(Product<T>{.m = current.rows,
                                  .n = current.units,
                                  .k = layer.hidden,
                                  .a = {grads[share.rows.begin] + recurrence.slot * layer.slot, grads.stride},
                                  .b = recurrent_weights_(gate, share.units.begin),
                                  .c = source.data,
                                  .c_stride = source.stride,
                                  .accumulate = !recurrence.reads_spare},
                       step);
      }
    }
  }

  int64_t row_count(Interval steps) const { return schedule.offset(steps.end) - schedule.offset(steps.begin); }

  /// A slot of the gate gradients from a step on, for the units whose weight gradients this thread sums.
  Matrix<T> summed_grads(int64_t step, int slot) const {
    const Rows<T> grads = gate_grads_.at(schedule, step);
    return {grads.data + slot * layer.slot + summed_units_.begin, grads.stride};
  }

  /// Adds to a gate's rows of W's or R's gradient, given the packed rows that they multiplied.
  void add_to_weight(int index, int gate, Interval steps, int slot, const T* multiplied, int64_t width) const {
    add_outer_products(Product<T>{.m = summed_units_.size(),
                                  .n = width,
                                  .k = row_count(steps),
                                  .a = summed_grads(steps.begin, slot).transposed(),
                                  .b = Matrix<T>::from_packed(multiplied),
                                  .c = weight_rows(index, cell_.gates(), gate, width),
                                  .c_stride = width,
                                  .accumulate = true,
                                  .bf16 = cell_.bf16});
  }

  void add_column_sums(Interval steps, int slot, T* sums) const {
    static constexpr T one = 1;
    multiply_serial(Product<T>{.m = 1,
                               .n = summed_units_.size(),
                               .k = row_count(steps),
                               .a = {&one, 0, 0},
                               .b = summed_grads(steps.begin, slot),
                               .c = sums,
                               .accumulate = true});
  }

  void add_to_r(int gate, Interval chunk) const {
    const Interval steps{this->starts_from_zero(chunk.begin) ? 1 : chunk.begin, chunk.end};
    if (steps.size() == 0) return;
    const Cell::Recurrence recurrence = cell_.recurrence(gate);
    if (gate == 0 || recurrence.reads_spare) {
      const Rows<T> source = gate == 0 ? states.at(schedule, steps.begin)
                                       : gates.at(schedule, steps.begin).from(0, Cell::spare_slot * layer.slot);
      pack_matrix({source.data, source.stride}, row_count(steps), layer.hidden, packed_states_, cell_.bf16);
    }
    add_to_weight(r_grad, gate, steps, recurrence.slot, packed_states_, layer.hidden);
  }

  void add_to_biases(int gate, Interval chunk) const {
    T* input_bias = weight_rows(b_grad, 2 * cell_.gates(), gate, 1);
    T* recurrent_bias = weight_rows(b_grad, 2 * cell_.gates(), cell_.gates() + gate, 1);
    add_column_sums(chunk, gate, input_bias);
    if (const int slot = cell_.recurrence(gate).slot; slot != gate) {
      add_column_sums(chunk, slot, recurrent_bias);
    } else {
      std::copy_n(input_bias, summed_units_.size(), recurrent_bias);
    }
  }

  void add_weight_gradients(Interval chunk) const {
    if (output(w_grad) != nullptr) {
      const int64_t count = this->gather_inputs(chunk, {0, layer.batch});
      pack_matrix({inputs.data, inputs.stride}, count, layer.inputs, packed_inputs_, cell_.bf16);
    }
    // Gate by gate, so that each slot of gradients comes into the cache once.
    for (int gate = 0; gate < cell_.gates(); ++gate) {
      if (output(r_grad) != nullptr) add_to_r(gate, chunk);
      if (output(w_grad) != nullptr) add_to_weight(w_grad, gate, chunk, gate, packed_inputs_, layer.inputs);
      if (output(b_grad) != nullptr) add_to_biases(gate, chunk);
    }
    for (int gate = 0; gate < 3 && cell_.peepholes && output(p_grad) != nullptr; ++gate) {
      add_column_sums(chunk, Cell::peephole_slot + gate, weight_rows(p_grad, 3, gate, 1));
    }
  }

  /// The threads divide the chunk's rows.
  void write_input_gradient(Interval chunk) const {
    const Interval all{schedule.offset(chunk.begin), schedule.offset(chunk.end)};
    const Interval mine = all.part(share.peer, share.peers());
    const Rows<T> grads = gate_grads_.rows.from(mine.begin - all.begin);
    for (int gate = 0; gate < cell_.gates(); ++gate) {
      multiply_serial(Product<T>{.m = mine.size(),
                                 .n = round_up(layer.inputs, line_elements),
                                 .k = layer.hidden,
                                 .a = {grads.data + gate * layer.slot, grads.stride},
                                 .b = input_weights_(gate, 0),
                                 .c = inputs.data,
                                 .c_stride = inputs.stride,
                                 .accumulate = gate > 0,
                                 .bf16 = cell_.bf16});
    }
    T* gradient = output(x_grad);
    for (int64_t at = mine.begin, step = chunk.begin; at < mine.end; ++at) {
      while (schedule.offset(step + 1) <= at) ++step;
      std::copy_n(inputs[at - mine.begin], layer.inputs,
                  gradient + this->place(layer.x, step, at - schedule.offset(step)));
    }
  }

  const Cell& cell_;
  T* tape_;
  Interval summed_units_;  // whose weight gradients this thread sums over all rows
  Ring<T> gate_grads_;
  Rows<T> state_grads_;
  GateMatrices<T> input_weights_;
  GateMatrices<T> recurrent_weights_;
  T* packed_inputs_;
  T* packed_states_;
};

template <class T>
Run typed_kernel(Prepare& p, const Layer& layer) {
  const Split split(layer, thread_count(), static_cast<bool>(p.input(lengths_input)));
  return [layer, split, scratch = BackwardScratch<T>(p, layer, split)](Call& call) {
    const Schedule schedule(layer, call.input(lengths_input), scratch.sweep.schedule(call));
    run_shares(layer, split, [&](const Share& share) {
      for (int64_t direction = share.directions.begin; direction < share.directions.end; ++direction) {
        BackwardSweep<T>(Sweep<T>(call, layer, schedule, share, direction, scratch.sweep), scratch).run();
      }
    });
  };
}

}  // namespace

Run backward_kernel(Prepare& p, CellKind kind) {
  const Layer layer(p, kind);
  return p.input(x_input).dtype() == DType::float64 ? typed_kernel<double>(p, layer) : typed_kernel<float>(p, layer);
}

}  // namespace tenon
