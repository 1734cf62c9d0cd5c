// LSTM, GRU and RNN. One launch makes a time step of all directions: the recurrent product, and then the gates.
//
// `gates` has a row for each direction, time and sequence, which starts as x W and ends as the activations' arguments.
// `hs` and `cs` have in the same row the state before that time, and the final state in rows after those. A GRU's
// `spare` has the candidate's h R + Rb with linear_before_reset, and otherwise r h. Past a sequence's length
// the state is kept, and Y and the gates' gradients are zero.

#define STEP_ROWS (STEP_ROW_BYTES / (int)sizeof(T))
#define LANES (GROUP / STEP_UNITS)
#define MAX_GATES 4
#define STEP_SUMS (MAX_GATES * STEP_ROWS)

typedef struct {
  T value;
  T slope;
} Activated;

DEVICE Activated activated(T value, T slope) {
  const Activated y = {value, slope};
  return y;
}

// Unlike y (1 - y), it does not cancel where the gate is saturated.
DEVICE T sigmoid_slope(T x) {
  const T small = exp(-fabs(x));
  return small / ((1 + small) * (1 + small));
}

DEVICE Activated evaluate(Activation f, T x) {
  const T alpha = (T)f.alpha;
  const T beta = (T)f.beta;
  switch (f.kind) {
    case activation_sigmoid: return activated(sigmoid(x), sigmoid_slope(x));
    case activation_tanh:
    case activation_scaled_tanh:  // alpha and beta are 1 for the first
      return activated(alpha * saturating_tanh(beta * x), 4 * alpha * beta * sigmoid_slope(2 * beta * x));
    case activation_relu: return activated(x < 0 ? 0 : x, x > 0);
    case activation_affine: return activated(alpha * x + beta, alpha);
    case activation_leaky_relu: return x > 0 ? activated(x, 1) : activated(alpha * x, alpha);
    case activation_thresholded_relu: return x < alpha ? activated(0, 0) : activated(x, 1);
    case activation_hard_sigmoid: {
      const T line = alpha * x + beta;
      return line <= 0 ? activated(0, 0) : line >= 1 ? activated(1, 0) : activated(line, alpha);
    }
    case activation_elu: return x > 0 ? activated(x, 1) : activated(alpha * expm1(x), alpha * exp(x));
    case activation_softsign: return activated(x / (1 + fabs(x)), 1 / ((1 + fabs(x)) * (1 + fabs(x))));
    default: return activated(softplus(x), sigmoid(x));
  }
}

// One hidden unit of one sequence, at one time.
typedef struct {
  int direction;
  int sequence;
  int unit;
  int exists;
  int time;  // `steps` stands for the final state
  int is_live;
} Cell;

// ONNX's f, g and h are functions 0, 1 and 2. All but the last have their argument clipped.
DEVICE Activated activate(const Layer* layer, Cell c, int function, T x) {
  const T limit = function == 2 ? HIGHEST : (T)layer->clip;
  const Activated y = evaluate(layer->activations[c.direction][function], x < -limit ? -limit : x > limit ? limit : x);
  return activated(y.value, fabs(x) > limit ? 0 : y.slope);
}

// The time of a direction's step number `order`.
DEVICE int time_of(const Layer* layer, int direction, int order) {
  return order < layer->steps && (layer->reverse || direction == 1) ? layer->steps - 1 - order : order;
}

DEVICE int row_of(const Layer* layer, int direction, int order, int sequence) {
  if (order == layer->steps) return (layer->directions * layer->steps + direction) * layer->batch + sequence;
  const int time = time_of(layer, direction, order);
  return direction * layer->rows.direction + time * layer->rows.time + sequence * layer->rows.batch;
}

DEVICE int state_at(const Layer* layer, Cell c, int order) {
  return row_of(layer, c.direction, order, c.sequence) * layer->hidden + c.unit;
}

DEVICE int gate_at(const Layer* layer, Cell c, int order, int gate) {
  return (row_of(layer, c.direction, order, c.sequence) * layer->gates + gate) * layer->hidden + c.unit;
}

DEVICE int placed(const Placement* p, Cell c) {
  return c.time * p->time + c.direction * p->direction + c.sequence * p->batch + c.unit;
}

// Side 0 is Wb, and side 1 is Rb.
DEVICE T bias_of(const Layer* layer, Cell c, GLOBAL const T* bias, int side, int gate) {
  return bias ? bias[((2 * c.direction + side) * layer->gates + gate) * layer->hidden + c.unit] : 0;
}

DEVICE T peephole_of(const Layer* layer, Cell c, GLOBAL const T* peepholes, int gate) {
  return peepholes ? peepholes[(3 * c.direction + gate) * layer->hidden + c.unit] : 0;
}

// The first of a group's cells.
DEVICE Cell corner(const Layer* layer) {
  const int across = (layer->hidden + STEP_UNITS - 1) / STEP_UNITS;
  const int down = (layer->batch + STEP_ROWS - 1) / STEP_ROWS;
  const Cell c = {
      GROUP_ID / (across * down), GROUP_ID / across % down * STEP_ROWS, GROUP_ID % across * STEP_UNITS, 0, 0, 0};
  return c;
}

// The first items of a group each finish one cell.
DEVICE Cell own_cell(const Layer* layer, int order, GLOBAL const void* lengths, GLOBAL Fault* fault) {
  Cell c = corner(layer);
  c.sequence += LOCAL_ID / STEP_UNITS;
  c.unit += LOCAL_ID % STEP_UNITS;
  c.exists = LOCAL_ID < STEP_ROWS * STEP_UNITS && c.sequence < layer->batch && c.unit < layer->hidden;
  c.time = time_of(layer, c.direction, order);
  c.is_live = c.exists && (!lengths || c.time < load_length(lengths, layer->lengths_type, c.sequence, layer->steps,
                                                            fault_sequence_length, fault));
  return c;
}

// For the group's cells and gates [first, last), multiplies the rows of `left` at step `order` by rows of `weights`
// [direction, gate, unit, hidden]. A row of `left` has `slots` parts: one that all gates read, or one for each.
// LANES items share a unit, and read adjacent elements; each keeps a sum for every gate and sequence in registers.
DEVICE void multiply_tile(const Layer* layer, int order, GLOBAL const T* left, int slots, GLOBAL const T* weights,
                          int first, int last, LOCAL T* shared) {
  const Cell c = corner(layer);
  const int hidden = layer->hidden;
  const int lane = LOCAL_ID % LANES;
  const int unit = c.unit + LOCAL_ID / LANES;
  int rows[STEP_ROWS];
  T sums[STEP_SUMS];
#pragma unroll
  for (int r = 0; r < STEP_ROWS; ++r) {
    rows[r] = row_of(layer, c.direction, order, min(c.sequence + r, layer->batch - 1)) * slots * hidden;
  }
#pragma unroll
  for (int i = 0; i < STEP_SUMS; ++i) sums[i] = 0;
  for (int k = lane; k < hidden && unit < hidden; k += LANES) {
#pragma unroll
    for (int gate = 0; gate < MAX_GATES; ++gate) {
      if (gate < first || gate >= last) continue;
      const T weight = weights[((c.direction * layer->gates + gate) * hidden + unit) * hidden + k];
#pragma unroll
      for (int r = 0; r < STEP_ROWS; ++r)
        sums[gate * STEP_ROWS + r] += weight * left[rows[r] + (slots > 1 ? gate * hidden : 0) + k];
    }
  }
#pragma unroll
  for (int i = 0; i < STEP_SUMS; ++i) shared[i * GROUP + LOCAL_ID] = sums[i];
  BARRIER();

  // Each item adds up the lanes of one sum. Neighbours start at different lanes, and so in different memory banks.
  if (LOCAL_ID < STEP_SUMS * STEP_UNITS) {
    T total = 0;
    for (int i = 0; i < LANES; ++i) total += shared[LOCAL_ID * LANES + (i + LOCAL_ID) % LANES];
    shared[LOCAL_ID * LANES + LOCAL_ID % LANES] = total;
  }
  BARRIER();
}

// What multiply_tile made for a gate of this item's cell.
DEVICE T product_of(LOCAL const T* shared, int gate) {
  const int sum = gate * STEP_ROWS * STEP_UNITS + LOCAL_ID;
  return shared[sum * LANES + sum % LANES];
}

DEVICE T all_products(LOCAL const T* shared) {
  return product_of(shared, 0) + product_of(shared, 1) + product_of(shared, 2) + product_of(shared, 3);
}

// ---- Forwards

// Copies a state in ONNX's layout to the rows of step 0, or with `is_final` from the last rows.
KERNEL copy_state(UNIFORM Layer layer, int is_final, GLOBAL T* h, GLOBAL T* c, GLOBAL T* hs, GLOBAL T* cs) {
  const int row = ITEM / layer.hidden;
  if (row >= layer.directions * layer.batch) return;
  const Cell cell = {row / layer.batch, row % layer.batch, ITEM % layer.hidden, 1, 0, 0};
  const int outer = placed(&layer.state, cell);
  const int inner = state_at(&layer, cell, is_final ? layer.steps : 0);
  if (is_final) {
    if (h) h[outer] = hs[inner];
    if (c && cs) c[outer] = cs[inner];
  } else {
    hs[inner] = h ? h[outer] : 0;
    if (cs) cs[inner] = c ? c[outer] : 0;
  }
}

DEVICE void finish_step(const Layer* layer, Cell c, int order, T h, GLOBAL T* hs, GLOBAL T* y) {
  hs[state_at(layer, c, order + 1)] = c.is_live ? h : hs[state_at(layer, c, order)];
  if (y) y[placed(&layer->y, c)] = c.is_live ? h : 0;
}

// Adds to a gate's x W the recurrent term and Wb.
DEVICE T complete_gate(const Layer* layer, Cell c, int order, int gate, T term, GLOBAL const T* bias, GLOBAL T* gates) {
  return gates[gate_at(layer, c, order, gate)] += term + bias_of(layer, c, bias, 0, gate);
}

DEVICE T recurrent_term(const Layer* layer, Cell c, int gate, GLOBAL const T* bias, LOCAL const T* shared) {
  return product_of(shared, gate) + bias_of(layer, c, bias, 1, gate);
}

// h' = f(x W + h R)
KERNEL rnn_step(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const T* bias,
                GLOBAL const void* lengths, GLOBAL const T* peepholes, GLOBAL T* gates, GLOBAL T* hs, GLOBAL T* unused,
                GLOBAL T* y, GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  multiply_tile(&layer, order, hs, 1, r, 0, 1, shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
  const T x = complete_gate(&layer, c, order, 0, recurrent_term(&layer, c, 0, bias, shared), bias, gates);
  finish_step(&layer, c, order, activate(&layer, c, 0, x).value, hs, y);
}

enum { gru_update, gru_reset, gru_candidate };

// h' = (1 - z) n + z h. The candidate n takes in r (h R + Rb); or (r h) R + Rb, which needs a second phase.
KERNEL gru_step(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const T* bias,
                GLOBAL const void* lengths, GLOBAL const T* peepholes, GLOBAL T* gates, GLOBAL T* hs, GLOBAL T* spare,
                GLOBAL T* y, GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  const int linear = layer.linear_before_reset;
  multiply_tile(&layer, order, phase == 0 ? hs : spare, 1, r, phase == 0 ? 0 : gru_candidate,
                linear || phase == 1 ? 3 : 2, shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
  const int at = state_at(&layer, c, order);
  T term = recurrent_term(&layer, c, gru_candidate, bias, shared);
  if (phase == 0) {
    for (int gate = gru_update; gate <= gru_reset; ++gate) {
      complete_gate(&layer, c, order, gate, recurrent_term(&layer, c, gate, bias, shared), bias, gates);
    }
    const T reset = activate(&layer, c, 0, gates[gate_at(&layer, c, order, gru_reset)]).value;
    spare[at] = linear ? term : reset * hs[at];
    if (!linear) return;
    term *= reset;
  }
  const T candidate = activate(&layer, c, 1, complete_gate(&layer, c, order, gru_candidate, term, bias, gates)).value;
  const T update = activate(&layer, c, 0, gates[gate_at(&layer, c, order, gru_update)]).value;
  finish_step(&layer, c, order, candidate + update * (hs[at] - candidate), hs, y);
}

enum { lstm_input, lstm_output, lstm_forget, lstm_candidate };

// c' = f c + i g, and h' = o output(c'). With peepholes, i and f also see c, and o sees c'.
KERNEL lstm_step(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const T* bias,
                 GLOBAL const void* lengths, GLOBAL const T* peepholes, GLOBAL T* gates, GLOBAL T* hs, GLOBAL T* cs,
                 GLOBAL T* y, GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  multiply_tile(&layer, order, hs, 1, r, 0, 4, shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
#define GATE(gate, function, peeped)                                                                                \
  activate(                                                                                                         \
      &layer, c, function,                                                                                          \
      complete_gate(&layer, c, order, gate, recurrent_term(&layer, c, gate, bias, shared) + (peeped), bias, gates)) \
      .value
  const T before = cs[state_at(&layer, c, order)];
  const T input = GATE(lstm_input, 0, peephole_of(&layer, c, peepholes, lstm_input) * before);
  const T forget = GATE(lstm_forget, 0, peephole_of(&layer, c, peepholes, lstm_forget) * before);
  const T after = (layer.input_forget ? 1 - input : forget) * before + input * GATE(lstm_candidate, 1, 0);
  const T output = GATE(lstm_output, 0, peephole_of(&layer, c, peepholes, lstm_output) * after);
#undef GATE
  cs[state_at(&layer, c, order + 1)] = c.is_live ? after : before;
  finish_step(&layer, c, order, output * activate(&layer, c, 2, after).value, hs, y);
}

// ---- Backwards, from the last step to step -1, which only completes the gradient of the initial state.
//
// `r` has each gate's matrix transposed. `dh` and `dc`, in the layout of ONNX's states, carry what flows past the
// gates. `dx` is the gradient of the gates' x W, and `dr` that of their h R, which differs only for
// linear_before_reset.

// The gradient of the state after this step, which it leaves in dh.
DEVICE T arriving(const Layer* layer, Cell c, int order, GLOBAL const T* dy, GLOBAL T* dh, LOCAL const T* shared) {
  const T from_y = dy && c.is_live && order >= 0 ? dy[placed(&layer->y, c)] : 0;
  return dh[placed(&layer->state, c)] += all_products(shared) + from_y;
}

// The number of gates that the following step sends a gradient through.
DEVICE int following(const Layer* layer, int order, int gates) { return order + 1 < layer->steps ? gates : 0; }

KERNEL rnn_step_back(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const void* lengths,
                     GLOBAL const T* peepholes, GLOBAL const T* gates, GLOBAL const T* hs, GLOBAL const T* unused,
                     GLOBAL const T* dy, GLOBAL T* dh, GLOBAL T* dc, GLOBAL T* dx, GLOBAL T* dr, GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  multiply_tile(&layer, order + 1, dx, 1, r, 0, following(&layer, order, 1), shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
  const T d = arriving(&layer, c, order, dy, dh, shared);
  if (order < 0) return;
  const int at = gate_at(&layer, c, order, 0);
  dx[at] = c.is_live ? d * activate(&layer, c, 0, gates[at]).slope : 0;
  if (c.is_live) dh[placed(&layer.state, c)] = 0;
}

KERNEL gru_step_back(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const void* lengths,
                     GLOBAL const T* peepholes, GLOBAL const T* gates, GLOBAL const T* hs, GLOBAL const T* spare,
                     GLOBAL const T* dy, GLOBAL T* dh, GLOBAL T* dc, GLOBAL T* dx, GLOBAL T* dr, GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  const int linear = layer.linear_before_reset;
  multiply_tile(&layer, order + 1 - phase, dr, 3, r, phase == 0 ? 0 : gru_candidate,
                phase == 0 ? following(&layer, order, linear ? 3 : 2) : 3, shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
  const T d = phase == 0 ? arriving(&layer, c, order, dy, dh, shared) : 0;
  if (order < 0) return;
  const int z = gate_at(&layer, c, order, gru_update);
  const int reset_at = gate_at(&layer, c, order, gru_reset);
  const int n = gate_at(&layer, c, order, gru_candidate);
  if (!c.is_live) {
    dx[z] = dx[reset_at] = dx[n] = dr[z] = dr[reset_at] = dr[n] = 0;
    return;
  }
  const int at = state_at(&layer, c, order);
  const Activated reset = activate(&layer, c, 0, gates[reset_at]);
  if (phase == 1) {
    dx[reset_at] = all_products(shared) * hs[at] * reset.slope;
    dh[placed(&layer.state, c)] += all_products(shared) * reset.value;
    return;
  }
  const Activated update = activate(&layer, c, 0, gates[z]);
  const Activated candidate = activate(&layer, c, 1, gates[n]);
  const T dn = (d - d * update.value) * candidate.slope;
  dx[z] = dr[z] = d * (hs[at] - candidate.value) * update.slope;
  dx[n] = dn;
  dh[placed(&layer.state, c)] = d * update.value;
  if (!linear) return;
  dx[reset_at] = dr[reset_at] = dn * spare[at] * reset.slope;
  dr[n] = dn * reset.value;
}

// With peepholes, `terms` gets those of their gradient, in rows like the gates'.
KERNEL lstm_step_back(UNIFORM Layer layer, int order, int phase, GLOBAL const T* r, GLOBAL const void* lengths,
                      GLOBAL const T* peepholes, GLOBAL const T* gates, GLOBAL const T* hs, GLOBAL const T* cs,
                      GLOBAL const T* dy, GLOBAL T* dh, GLOBAL T* dc, GLOBAL T* dx, GLOBAL T* terms,
                      GLOBAL Fault* fault) {
  SHARED T shared[STEP_SUMS * GROUP];
  multiply_tile(&layer, order + 1, dx, 4, r, 0, following(&layer, order, 4), shared);
  const Cell c = own_cell(&layer, order, lengths, fault);
  if (!c.exists) return;
  const T d = arriving(&layer, c, order, dy, dh, shared);
  if (order < 0) return;
  const T before = cs[state_at(&layer, c, order)];
  const T after = cs[state_at(&layer, c, order + 1)];
  T grads[4] = {0, 0, 0, 0};
  if (c.is_live) {
    const Activated input = activate(&layer, c, 0, gates[gate_at(&layer, c, order, lstm_input)]);
    const Activated output = activate(&layer, c, 0, gates[gate_at(&layer, c, order, lstm_output)]);
    const Activated forget = layer.input_forget ? activated(1 - input.value, 0)
                                                : activate(&layer, c, 0, gates[gate_at(&layer, c, order, lstm_forget)]);
    const Activated candidate = activate(&layer, c, 1, gates[gate_at(&layer, c, order, lstm_candidate)]);
    const Activated squashed = activate(&layer, c, 2, after);
    const int at = placed(&layer.state, c);
    grads[lstm_output] = d * squashed.value * output.slope;
    const T d_after = dc[at] + d * output.value * squashed.slope +
                      grads[lstm_output] * peephole_of(&layer, c, peepholes, lstm_output);
    grads[lstm_input] = d_after * (candidate.value - (layer.input_forget ? before : 0)) * input.slope;
    grads[lstm_forget] = d_after * before * forget.slope;
    grads[lstm_candidate] = d_after * input.value * candidate.slope;
    dc[at] = d_after * forget.value + grads[lstm_input] * peephole_of(&layer, c, peepholes, lstm_input) +
             grads[lstm_forget] * peephole_of(&layer, c, peepholes, lstm_forget);
    dh[at] = 0;
  }
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) {
    dx[gate_at(&layer, c, order, gate)] = grads[gate];
    if (peepholes) terms[gate_at(&layer, c, order, gate)] = grads[gate] * (gate == lstm_output ? after : before);
  }
}
