// The cells' equations and their derivatives, for float in vectors and for double.
#include "plugins/rnn/cell.hpp"

#define HWY_TARGET_INCLUDE "plugins/rnn/cell.cpp"
#include "plugins/common/any_real-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

template <class V>
struct Activated {
  V value;
  V slope;
};

// An activation function says what to keep() of its argument, and can open() that into its value and slope.

template <class V>
struct Sigmoid {
  HWY_INLINE V keep(V x) const { return sigmoid(x); }
  HWY_INLINE Activated<V> open(V y) const { return {y, y - y * y}; }
};

template <class V>
struct Tanh {
  HWY_INLINE V keep(V x) const { return tanh(x); }
  HWY_INLINE Activated<V> open(V y) const { return {y, splat_as<V>(1) - y * y}; }
};

/// Keeps the argument itself, since a value does not tell whether it was clipped.
template <class V>
struct AnyFunction {
  HWY_INLINE V keep(V x) const { return x; }

  HWY_NOINLINE Activated<V> open(V x) const {
    const V low = splat_as<V>(-clip);
    const V high = splat_as<V>(clip);
    const Activated<V> y = evaluate(at_most(at_least(x, low), high));
    const V zero = splat_as<V>(0);
    return {y.value, select(x < low, zero, select(x > high, zero, y.slope))};
  }

  HWY_INLINE Activated<V> evaluate(V x) const {
    const V zero = splat_as<V>(0);
    const V one = splat_as<V>(1);
    const V alpha = splat_as<V>(function.alpha);
    const V beta = splat_as<V>(function.beta);
    switch (function.kind) {
      case ActivationFunction::sigmoid: return Sigmoid<V>().open(sigmoid(x));
      case ActivationFunction::tanh: return Tanh<V>().open(tanh(x));
      case ActivationFunction::relu: return {at_least(x, zero), select(x > zero, one, zero)};
      case ActivationFunction::affine: return {alpha * x + beta, alpha};
      case ActivationFunction::leaky_relu: return {select(x > zero, x, alpha * x), select(x > zero, one, alpha)};
      case ActivationFunction::thresholded_relu: return {select(x < alpha, zero, x), select(x < alpha, zero, one)};
      case ActivationFunction::scaled_tanh: {
        const Activated<V> inner = Tanh<V>().open(tanh(beta * x));
        return {alpha * inner.value, alpha * beta * inner.slope};
      }
      case ActivationFunction::hard_sigmoid: {
        const V line = alpha * x + beta;
        return {at_most(at_least(line, zero), one), select(line > zero, select(line < one, alpha, zero), zero)};
      }
      case ActivationFunction::elu: {
        const V below = alpha * expm1_bounded(at_most(x, zero));
        return {select(x > zero, x, below), select(x > zero, one, below + alpha)};
      }
      case ActivationFunction::softsign: {
        const V divisor = one + at_least(x, zero - x);
        return {x / divisor, one / (divisor * divisor)};
      }
      case ActivationFunction::softplus: break;
    }
    return {softplus(x), sigmoid(x)};
  }

  ActivationFunction function;
  double clip;
};

/// ONNX's f, g and h are `gate`, `candidate` and `output`; a plain RNN has only a candidate.
template <class T, class Gate, class Candidate>
class Equations {
 public:
  using V = VecOf<T>;

  Equations(const Step<T>& step, Gate gate, Candidate candidate, Candidate output)
      : step_(step), slot_(step.slot), gate_(gate), candidate_(candidate), output_(output) {}

  void forward(Rows<T> next_state, bool replay) const {
    for (int64_t row = 0; row < step_.rows; ++row) {
      const Forward at{step_.gates[row], step_.state[row], next_state[row], replay};
      switch (step_.cell.kind) {
        case CellKind::rnn: rnn(at); break;
        case CellKind::gru: gru(at); break;
        case CellKind::lstm: lstm(at); break;
      }
    }
  }

  void backward(Rows<T> gate_grads, Rows<T> state_grads) const {
    for (int64_t row = 0; row < step_.rows; ++row) {
      const Backward at{step_.gates[row], step_.state[row], gate_grads[row], state_grads[row]};
      if (row + 1 < step_.rows) prefetch(step_.gates[row + 1], gate_grads[row + 1]);
      switch (step_.cell.kind) {
        case CellKind::rnn: rnn(at); break;
        case CellKind::gru: gru(at); break;
        case CellKind::lstm: lstm(at); break;
      }
    }
  }

 private:
  struct Forward {
    T* gates;
    const T* state;
    T* next;
    bool replay;
  };

  struct Backward {
    const T* gates;
    const T* state;
    T* gate_grads;
    T* state_grads;
  };

  template <class F>
  HWY_INLINE void for_units(const F& body) const {
    const int64_t units = step_.units;
    for (int64_t u = 0; u < units; u += lanes_of<T>) body(u);
  }

  /// The tape has left the near caches by the backward pass, and another core has read the gradients' lines.
  HWY_INLINE void prefetch(const T* gates, T* gate_grads) const {
    for (int slot = 0; slot < step_.cell.gate_slots(); ++slot) {
      for (int64_t u = 0; u < step_.units; u += 64 / sizeof(T)) {
        __builtin_prefetch(gates + slot * slot_ + u);
        __builtin_prefetch(gate_grads + slot * slot_ + u, 1);
      }
    }
  }

  /// Replaces a gate's products by what its function keeps of them. Short loops like this one overlap their
  /// iterations, which the whole cell's long chain of dependent instructions would not.
  template <class Function>
  HWY_INLINE void activate(const Function& function, T* gate) const {
    for_units([&](int64_t u) HWY_ATTR { store(function.keep(load(gate + u)), gate + u); });
  }

  HWY_INLINE void add_product(T* sum, const T* a, const T* b) const {
    for_units([&](int64_t u) HWY_ATTR { store(load(sum + u) + load(a + u) * load(b + u), sum + u); });
  }

  HWY_INLINE void set_product(T* product, const T* a, const T* b) const {
    for_units([&](int64_t u) HWY_ATTR { store(load(a + u) * load(b + u), product + u); });
  }

  // h' = candidate

  HWY_INLINE void rnn(Forward at) const {
    if (!at.replay) activate(candidate_, at.gates);
    for_units([&](int64_t u) HWY_ATTR { store(candidate_.open(load(at.gates + u)).value, at.next + u); });
  }

  HWY_INLINE void rnn(Backward at) const {
    for_units([&](int64_t u) HWY_ATTR {
      store(load(at.state_grads + u) * candidate_.open(load(at.gates + u)).slope, at.gate_grads + u);
      store(splat_as<V>(0), at.state_grads + u);
    });
  }

  // h' = (1 - z) n + z h, where the candidate n takes in r (h R + Rb), or (r h) R + Rb.

  HWY_INLINE void gru(Forward at) const {
    const int64_t z = 0, r = slot_, n = 2 * slot_, spare = Cell::spare_slot * slot_;
    const bool linear = step_.cell.linear_before_reset;
    if (!at.replay && step_.phase == 0) {
      activate(gate_, at.gates + z);
      activate(gate_, at.gates + r);
      for_units([&](int64_t u) HWY_ATTR {
        T* gates = at.gates + u;
        const V reset = gate_.open(load(gates + r)).value;
        if (linear) {
          store(load(gates + n) + reset * load(gates + spare), gates + n);
        } else {
          store(reset * load(at.state + u), gates + spare);
        }
      });
    }
    if (!linear && step_.phase == 0) return;
    if (!at.replay) activate(candidate_, at.gates + n);
    for_units([&](int64_t u) HWY_ATTR {
      const V candidate = candidate_.open(load(at.gates + n + u)).value;
      const V update = gate_.open(load(at.gates + z + u)).value;
      store(candidate + update * (load(at.state + u) - candidate), at.next + u);
    });
  }

  HWY_INLINE void gru(Backward at) const {
    const int64_t z = 0, r = slot_, n = 2 * slot_, spare = Cell::spare_slot * slot_;
    const bool linear = step_.cell.linear_before_reset;
    if (!linear && step_.phase == 0) {
      return for_units([&](int64_t u) HWY_ATTR {
        const Activated<V> reset = gate_.open(load(at.gates + r + u));
        const V d_product = load(at.gate_grads + spare + u);
        store(d_product * load(at.state + u) * reset.slope, at.gate_grads + r + u);
        store(load(at.state_grads + u) + d_product * reset.value, at.state_grads + u);
      });
    }
    for_units([&](int64_t u) HWY_ATTR {
      const T* gates = at.gates + u;
      T* grads = at.gate_grads + u;
      const Activated<V> update = gate_.open(load(gates + z));
      const Activated<V> candidate = candidate_.open(load(gates + n));
      const V dh = load(at.state_grads + u);
      const V dn = (dh - dh * update.value) * candidate.slope;
      store(dh * (load(at.state + u) - candidate.value) * update.slope, grads + z);
      store(dn, grads + n);
      store(dh * update.value, at.state_grads + u);
      if (!linear) return;
      const Activated<V> reset = gate_.open(load(gates + r));
      store(dn * load(gates + spare) * reset.slope, grads + r);
      store(dn * reset.value, grads + spare);
    });
  }

  // c' = f c + i g, and h' = o output(c'). With peepholes, i and f also see c, and o sees c'.

  HWY_INLINE Activated<V> forget_gate(const T* kept, V input) const {
    if (step_.cell.input_forget) return {splat_as<V>(1) - input, splat_as<V>(0)};
    return gate_.open(load(kept));
  }

  HWY_INLINE void lstm(Forward at) const {
    const int64_t i = 0, o = slot_, f = 2 * slot_, g = 3 * slot_;
    const T* c = at.state + step_.state_slot;
    T* next_c = at.next + step_.state_slot;
    if (!at.replay) {
      if (step_.cell.peepholes) {
        add_product(at.gates + i, step_.peepholes + i, c);
        add_product(at.gates + f, step_.peepholes + f, c);
      }
      activate(gate_, at.gates + i);
      activate(gate_, at.gates + f);
      activate(candidate_, at.gates + g);
    }
    for_units([&](int64_t u) HWY_ATTR {
      const V input = gate_.open(load(at.gates + i + u)).value;
      const V forget = forget_gate(at.gates + f + u, input).value;
      store(forget * load(c + u) + input * candidate_.open(load(at.gates + g + u)).value, next_c + u);
    });
    if (!at.replay) {
      if (step_.cell.peepholes) add_product(at.gates + o, step_.peepholes + o, next_c);
      activate(gate_, at.gates + o);
    }
    for_units([&](int64_t u) HWY_ATTR {
      const V shown = output_.open(output_.keep(load(next_c + u))).value;
      store(gate_.open(load(at.gates + o + u)).value * shown, at.next + u);
    });
  }

  HWY_INLINE void lstm(Backward at) const {
    const int64_t i = 0, o = slot_, f = 2 * slot_, g = 3 * slot_;
    const T* c = at.state + step_.state_slot;
    T* dc = at.state_grads + step_.state_slot;
    T* peephole_grads = at.gate_grads + Cell::peephole_slot * slot_;
    const bool peepholes = step_.cell.peepholes;
    for_units([&](int64_t u) HWY_ATTR {
      const V input = gate_.open(load(at.gates + i + u)).value;
      const V forget = forget_gate(at.gates + f + u, input).value;
      const V next_c = forget * load(c + u) + input * candidate_.open(load(at.gates + g + u)).value;
      const Activated<V> shown = output_.open(output_.keep(next_c));
      const Activated<V> out = gate_.open(load(at.gates + o + u));
      const V dh = load(at.state_grads + u);
      const V d_out = dh * shown.value * out.slope;
      store(d_out, at.gate_grads + o + u);
      store(load(dc + u) + dh * out.value * shown.slope, dc + u);
      store(splat_as<V>(0), at.state_grads + u);
      if (peepholes) store(d_out * next_c, peephole_grads + o + u);
    });
    if (peepholes) add_product(dc, step_.peepholes + o, at.gate_grads + o);
    const bool coupled = step_.cell.input_forget;
    for_units([&](int64_t u) HWY_ATTR {
      const Activated<V> input = gate_.open(load(at.gates + i + u));
      const Activated<V> forget = forget_gate(at.gates + f + u, input.value);
      const Activated<V> candidate = candidate_.open(load(at.gates + g + u));
      const V d_next = load(dc + u);
      const V by_input = coupled ? candidate.value - load(c + u) : candidate.value;
      store(d_next * by_input * input.slope, at.gate_grads + i + u);
      store(d_next * load(c + u) * forget.slope, at.gate_grads + f + u);
      store(d_next * input.value * candidate.slope, at.gate_grads + g + u);
      store(d_next * forget.value, dc + u);
    });
    if (!peepholes) return;
    for (const int64_t gate : {i, f}) {
      add_product(dc, step_.peepholes + gate, at.gate_grads + gate);
      set_product(peephole_grads + gate, at.gate_grads + gate, c);
    }
  }

  const Step<T> step_;
  const int64_t slot_;
  const Gate gate_;
  const Candidate candidate_;
  const Candidate output_;
};

template <class T, class F>
HWY_INLINE void with_equations(const Step<T>& step, const F& use) {
  using V = VecOf<T>;
  const Cell& cell = step.cell;
  if constexpr (std::is_same_v<T, float>) {
    if (cell.usual) return use(Equations(step, Sigmoid<V>(), Tanh<V>(), Tanh<V>()));
  }
  const auto& [f, g, h] = cell.functions[step.direction];
  // `clip` bounds the gates' arguments, and leaves the cell state alone.
  use(Equations(step, AnyFunction<V>{f, cell.clip}, AnyFunction<V>{cell.kind == CellKind::rnn ? f : g, cell.clip},
                AnyFunction<V>{h, INFINITY}));
}

template <class T>
void forward(const Step<T>& step, Rows<T> next_state, bool replay) {
  with_equations(step, [&](const auto& equations) HWY_ATTR { equations.forward(next_state, replay); });
}

template <class T>
void backward(const Step<T>& step, Rows<T> gate_grads, Rows<T> state_grads) {
  with_equations(step, [&](const auto& equations) HWY_ATTR { equations.backward(gate_grads, state_grads); });
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {

void step_forward(const Step<float>& step, Rows<float> next_state, bool replay) {
  static const auto kernel = TENON_DISPATCH(forward<float>);
  kernel(step, next_state, replay);
}

void step_forward(const Step<double>& step, Rows<double> next_state, bool replay) {
  HWY_STATIC_DISPATCH(forward)(step, next_state, replay);
}

void step_backward(const Step<float>& step, Rows<float> gate_grads, Rows<float> state_grads) {
  static const auto kernel = TENON_DISPATCH(backward<float>);
  kernel(step, gate_grads, state_grads);
}

void step_backward(const Step<double>& step, Rows<double> gate_grads, Rows<double> state_grads) {
  HWY_STATIC_DISPATCH(backward)(step, gate_grads, state_grads);
}

}  // namespace tenon
#endif
