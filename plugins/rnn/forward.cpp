// The forward steps, and the kernel that runs them over a batch of sequences.
#include "plugins/rnn/sweep.hpp"

namespace tenon {

template <class T>
SweepScratch<T>::SweepScratch(Prepare& p, const Layer& layer, const Split& split, bool projects)
    : schedule(p.scratch<int64_t>(Schedule::scratch_size(layer))),
      weights(p.scratch<T>(projects && p.input(w_input) ? layer.directions * ForwardWeights<T>::size(layer) : 0)),
      peepholes(p.scratch<T>(layer.cell.peepholes ? split.threads() * 3 * layer.slot : 0)),
      inputs(p.scratch<T>(split.threads() * layer.chunk * layer.batch * layer.input_stride)) {}

template <class T>
Sweep<T>::Sweep(const Call& call, const Layer& layer, const Schedule& schedule, const Share& share, int direction,
                const SweepScratch<T>& scratch)
    : call(call),
      layer(layer),
      schedule(schedule),
      share(share),
      direction(direction),
      units(share.units.below(layer.hidden)),
      packed_weights(scratch.weights(call)),
      peepholes(scratch.peepholes(call)),
      inputs{scratch.inputs(call) + share.team.index * layer.chunk * layer.batch * layer.input_stride,
             layer.input_stride},
      gate_units{0, layer.slot} {
  if (layer.cell.peepholes) peepholes += share.team.index * 3 * layer.slot;
}

template <class T>
void Sweep<T>::load_peepholes() const {
  for (int gate = 0; gate < 3 && layer.cell.peepholes; ++gate) {
    const T* given = call.in<T>(p_input) + (3 * direction + gate) * layer.hidden;
    T* loaded = peepholes + gate * gate_units.size();
    std::fill(std::copy_n(given + units.begin, units.size(), loaded), loaded + share.units.size(), T{0});
  }
}

template <class T>
void Sweep<T>::use_weights(const T* packed) {
  if (packed != nullptr) packed_weights = const_cast<T*>(packed);
  packed_weights += direction * ForwardWeights<T>::size(layer);
  if (packed != nullptr) return;
  const ForwardWeights<T> weights(layer.cell, layer.inputs, layer.hidden, packed_weights);
  for (int gate = share.row_part; gate < layer.cell.gates(); gate += share.split.rows) {
    weights.pack(call.in<T>(w_input), call.in<T>(r_input), call.in<T>(b_input), direction, gate, share.units);
  }
  share.meet_rows();
}

template <class T>
Step<T> Sweep<T>::block(int64_t step, int phase) const {
  return {.cell = layer.cell,
          .direction = direction,
          .phase = phase,
          .rows = rows(step).size(),
          .units = share.units.size(),
          .slot = gate_units.size(),
          .state_slot = layer.slot,
          .peepholes = peepholes,
          .gates = own_gates(step),
          .state = own(states.at(schedule, step))};
}

template <class T>
void Sweep<T>::read_states(int first, Rows<T> to) const {
  for (int slot = 0; slot < layer.cell.state_slots(); ++slot) {
    const T* given = call.in<T>(first + slot);
    for (int64_t row = share.rows.begin; row < share.rows.end; ++row) {
      T* state = to[row] + slot * layer.slot + share.units.begin;
      std::fill_n(state, share.units.size(), T{0});
      if (given == nullptr) continue;
      std::copy_n(given + layer.state.at(0, direction, schedule.sequence(row)) + units.begin, units.size(), state);
    }
  }
}

template <class T>
void Sweep<T>::write_states(Rows<T> from, Interval rows, int first) const {
  for (int slot = 0; slot < layer.cell.state_slots() && rows.size() > 0; ++slot) {
    T* output = call.out<T>(first + slot);
    for (int64_t row = rows.begin; row < rows.end && output != nullptr; ++row) {
      std::copy_n(from[row] + slot * layer.slot + units.begin, units.size(),
                  output + layer.state.at(0, direction, schedule.sequence(row)) + units.begin);
    }
  }
}

template <class T>
void Sweep<T>::copy_states(Rows<T> from, Interval rows, Rows<T> to) const {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int slot = 0; slot < layer.cell.state_slots(); ++slot) {
      const int64_t column = slot * layer.slot + share.units.begin;
      std::copy_n(from[row] + column, share.units.size(), to[row] + column);
    }
  }
}

template <class T>
void Sweep<T>::zero_padding(T* tensor, const StepStrides& placement, Interval features) const {
  for (int64_t row = share.rows.begin; row < share.rows.end; ++row) {
    for (int64_t t = schedule.length(row); t < layer.steps; ++t) {
      std::fill_n(tensor + placement.at(t, direction, schedule.sequence(row)) + features.begin, features.size(), T{0});
    }
  }
}

template <class T>
int64_t Sweep<T>::gather_inputs(Interval steps, Interval some_rows) const {
  const T* x = call.in<T>(x_input);
  const StepStrides shared_by_directions{layer.x.time, 0, layer.x.batch};
  int64_t count = 0;
  for (int64_t step = steps.begin; step < steps.end; ++step) {
    for (int64_t row = some_rows.begin; row < std::min(some_rows.end, schedule.rows(step)); ++row) {
      std::copy_n(x + place(shared_by_directions, step, row), layer.inputs, inputs[count++]);
    }
  }
  return count;
}

template <class T>
void Sweep<T>::project(Interval steps) const {
  const ForwardWeights<T> weights(layer.cell, layer.inputs, layer.hidden, packed_weights);
  const bool steps_are_adjacent = share.split.rows == 1 || (gates.apart.size() > 0 && !schedule.is_ragged());
  const int64_t at_once = steps_are_adjacent ? steps.size() : 1;
  for (int64_t step = steps.begin; step < steps.end; step += at_once) {
    const int64_t count = gather_inputs({step, step + at_once}, share.rows);
    const Rows<T> started = own_gates(step);
    for (int gate = 0; gate < layer.cell.gates(); ++gate) {
      multiply(Product<T>{.m = count,
                          .n = share.units.size(),
                          .k = layer.inputs,
                          .a = {inputs.data, inputs.stride},
                          .b = weights.input(gate, share.units.begin),
                          .c = started.data + gate * gate_units.size(),
                          .c_stride = started.stride,
                          .bias = weights.biases[gate] + share.units.begin},
               step, steps.size());
    }
  }
}

template <class T>
void Sweep<T>::advance(int64_t step) const {
  const Cell& cell = layer.cell;
  const ForwardWeights<T> weights(cell, layer.inputs, layer.hidden, packed_weights);
  const Rows<T> h = states.at(schedule, step).from(share.rows.begin);
  const Rows<T> spare = gates.at(schedule, step).from(share.rows.begin, Cell::spare_slot * layer.slot);
  for (int phase = 0; phase < cell.phases(); ++phase) {
    if (phase > 0) share.meet_units(schedule);
    const Step<T> current = block(step, phase);
    for (int turn = 0; turn < cell.gates(); ++turn) {
      // Each step starts with the weights that the one before read last, and that are still in cache.
      const int gate = step % 2 == 0 ? turn : cell.gates() - 1 - turn;
      const Cell::Recurrence recurrence = cell.recurrence(gate);
      const bool adds = recurrence.slot == gate;
      if (recurrence.phase != phase || (adds && starts_from_zero(step))) continue;
      const Rows<T> source = recurrence.reads_spare ? spare : h;
      multiply(Product<T>{.m = current.rows,
                          .n = current.units,
                          .k = layer.hidden,
                          .a = {source.data, source.stride},
                          .b = weights.recurrent(gate, share.units.begin),
                          .c = current.gates.data + recurrence.slot * current.slot,
                          .c_stride = current.gates.stride,
                          .accumulate = adds,
                          .bias = adds ? nullptr : weights.biases[recurrence.slot] + share.units.begin},
               step);
    }
    step_forward(current, own(states.at(schedule, step + 1)), false);
  }
}

template <class T>
void Sweep<T>::replay(int64_t step) const {
  step_forward(block(step, layer.cell.phases() - 1), own(states.at(schedule, step + 1)), true);
}

template struct SweepScratch<float>;
template struct SweepScratch<double>;
template struct Sweep<float>;
template struct Sweep<double>;

namespace {

template <class T>
class ForwardKernel {
 public:
  ForwardKernel(Prepare& p, CellKind kind)
      : layer_(p, kind),
        tapes_gates_(p.output(tape_output) && layer_.recompute != Recompute::full),
        tapes_states_(p.output(tape_output) && layer_.recompute == Recompute::none),
        split_(layer_, thread_count(), static_cast<bool>(p.input(lengths_input)), tapes_gates_),
        gates_size_(tapes_gates_ ? 0
                                 : layer_.chunk * layer_.batch *
                                       std::max(layer_.gate_stride, split_.units * private_stride(split_))),
        states_size_(tapes_states_ ? 0 : 2 * layer_.batch * layer_.state_stride),
        scratch_(p, layer_, split_, true),
        gates_(p.scratch<T>(layer_.directions * gates_size_)),
        states_(p.scratch<T>(layer_.directions * states_size_)) {}

  void operator()(Call& call) const {
    const Schedule schedule(layer_, call.input(lengths_input), scratch_.schedule(call));
    run_shares(layer_, split_, [&](const Share& share) {
      for (int64_t direction = share.directions.begin; direction < share.directions.end; ++direction) {
        Sweep<T> sweep(call, layer_, schedule, share, direction, scratch_);
        sweep.use_weights(call.in<T>(packed_input));
        T* tape = call.out<T>(tape_output);
        const Ring<T> brief_states =
            brief_ring({states_(call) + direction * states_size_, layer_.state_stride}, 2, share);
        if (tapes_gates_) {
          sweep.gates = {sweep.taped_gates(tape), layer_.steps + 1};
        } else {
          use_brief_gates(sweep, gates_(call) + direction * gates_size_);
        }
        sweep.load_peepholes();
        sweep.states = tapes_states_ ? Ring<T>{sweep.taped_states(tape), layer_.steps + 1} : brief_states;
        run(sweep, tapes_states_ ? nullptr : tape, call.out<T>(y_output));
      }
    });
  }

 private:
  int64_t private_stride(const Split& split) const {
    return row_stride(layer_.cell.gate_slots() * split.widest(layer_));
  }

  static Ring<T> brief_ring(Rows<T> rows, int64_t period, const Share& share) {
    return {.rows = rows, .period = period, .apart = share.split.rows > 1 ? share.rows : Interval{}};
  }

  /// Gates that no other thread reads get rows of their own, or the cores' prefetchers would fight over them.
  void use_brief_gates(Sweep<T>& sweep, T* area) const {
    const Share& share = sweep.share;
    sweep.gates = brief_ring({area, layer_.gate_stride}, layer_.chunk, share);
    if (layer_.cell.phases() > 1) return;
    const int64_t stride = private_stride(share.split);
    sweep.gates.rows = {area + share.unit_part * layer_.chunk * layer_.batch * stride, stride};
    sweep.gate_units = {share.units.begin, share.units.begin + share.split.widest(layer_)};
  }

  /// Both pointers may be null.
  void run(const Sweep<T>& sweep, T* checkpoints, T* y) const {
    const Schedule& schedule = sweep.schedule;
    sweep.read_states(initial_h_input, sweep.states.at(schedule, 0));
    Interval running = sweep.share.rows;
    for (int64_t step = 0;; ++step) {
      const Rows<T> state = sweep.states.at(schedule, step);
      const Interval ended{std::max(running.begin, sweep.rows(step).end), running.end};
      sweep.write_states(state, ended, y_h_output);
      if (step == schedule.steps()) break;
      running = sweep.rows(step);
      if (checkpoints != nullptr && step % layer_.segment == 0) {
        sweep.copy_states(state, running, sweep.checkpoint(checkpoints, step));
      }

      sweep.share.meet_units(schedule);
      if (step % layer_.chunk == 0) sweep.project(Interval{step, step + layer_.chunk}.below(schedule.steps()));
      sweep.advance(step);

      if (y == nullptr) continue;
      const Rows<T> next = sweep.states.at(schedule, step + 1);
      for (int64_t row = running.begin; row < running.end; ++row) {
        std::copy_n(next[row] + sweep.units.begin, sweep.units.size(),
                    y + sweep.place(layer_.y, step, row) + sweep.units.begin);
      }
    }
    if (y != nullptr) sweep.zero_padding(y, layer_.y, sweep.units);
  }

  Layer layer_;
  bool tapes_gates_;
  bool tapes_states_;
  Split split_;
  int64_t gates_size_;
  int64_t states_size_;
  SweepScratch<T> scratch_;
  Scratch<T> gates_;
  Scratch<T> states_;
};

}  // namespace

Run forward_kernel(Prepare& p, CellKind kind) {
  if (p.input(x_input).dtype() == DType::float64) return ForwardKernel<double>(p, kind);
  return ForwardKernel<float>(p, kind);
}

}  // namespace tenon
