// Losses over classes, and CTC.

// ---- Classes. The label -1 is ignored.

// A target's element, of any number type.
DEVICE double load_label(GLOBAL const void* target, int type, int i) {
  if (type == type_float64) return ((GLOBAL const double*)target)[i];
  const int is_real = type == type_float32 || type == type_float16 || type == type_bfloat16;
  return is_real ? (double)load(target, type, i) : (double)load_integer(target, type, i);
}

KERNEL check_labels(int count, int classes, int ignores, double ignored, int type, GLOBAL const void* target,
                    GLOBAL long* labels, GLOBAL Fault* fault) {
  if (ITEM >= count) return;
  const double given = load_label(target, type, ITEM);
  labels[ITEM] = -1;
  if (ignores && given == ignored) return;
  if (given != floor(given)) {
    report(fault, fault_fractional_label, ITEM, as_long(given), classes);
  } else if (given < 0 || given >= classes) {
    report(fault, fault_label, ITEM, (long)given, classes);
  } else {
    labels[ITEM] = (long)given;
  }
}

// A group for each row. With log probabilities p, class weights w, the label y and smoothing s, its loss is
//   -(1 - s) w[y] p[y] - s / classes * sum of w[c] p[c].
KERNEL class_loss(int classes, int softmax, double smoothing, int summed, GLOBAL const T* scores,
                  GLOBAL const long* labels, GLOBAL const T* weights, GLOBAL const T* loss_grad, GLOBAL T* losses,
                  GLOBAL T* gradient, GLOBAL Fault* fault) {
  SHARED T shared[GROUP];
  GLOBAL const T* row = scores + GROUP_ID * classes;
  const long label = labels[GROUP_ID];
  const int counts = label >= 0 && label < classes;
  if (!counts && label != -1 && LOCAL_ID == 0) report(fault, fault_label, GROUP_ID, label, classes);

  Normalizer normalizer = normalize_scores(row, softmax ? classes : 0, 1, shared);
  if (!softmax) normalizer.peak = normalizer.log_sum = 0;
  const T own = counts ? (T)(1 - smoothing) * (weights ? weights[label] : 1) : 0;
  const T each = (T)(smoothing / classes);
  T spread = 0;
  T spread_loss = 0;
  for (int c = LOCAL_ID; c < classes && smoothing != 0; c += GROUP) {
    const T share = each * (weights ? weights[c] : 1);
    spread += share;
    spread_loss -= share * log_probability(normalizer, row[c]);
  }
  spread = across_group(combine_add, spread, shared);
  spread_loss = across_group(combine_add, spread_loss, shared);
  if (LOCAL_ID == 0) losses[GROUP_ID] = counts ? spread_loss - own * log_probability(normalizer, row[label]) : 0;

  for (int c = LOCAL_ID; c < classes && gradient; c += GROUP) {
    const T wanted = (c == label ? own : 0) + each * (weights ? weights[c] : 1);
    const T found = softmax ? (own + spread) * exp(log_probability(normalizer, row[c])) : 0;
    gradient[GROUP_ID * classes + c] = counts ? loss_grad[summed ? 0 : GROUP_ID] * (found - wanted) : 0;
  }
}

// ---- CTC. An alignment walks through states: a target's labels, with blanks around each. Log probabilities of paths
// grow with their length and so are doubles; only their differences go through exp and log in T.

#define IMPOSSIBLE (-(double)INFINITY)

DEVICE int steps_of(const Ctc* ctc, GLOBAL const void* input_lengths, int n, GLOBAL Fault* fault) {
  return load_length(input_lengths, ctc->input_lengths_type, n, ctc->steps, fault_input_length, fault);
}

DEVICE int states_of(const Ctc* ctc, GLOBAL const void* target_lengths, int n, GLOBAL Fault* fault) {
  return 2 * load_length(target_lengths, ctc->target_lengths_type, n, ctc->width, fault_target_length, fault) + 1;
}

// The class of a state; a bad label counts as the blank.
DEVICE int class_of(const Ctc* ctc, GLOBAL const void* targets, int n, int state) {
  const double label = state % 2 == 0 ? ctc->blank : load_label(targets, ctc->target_type, n * ctc->width + state / 2);
  return label >= 0 && label < ctc->classes ? (int)label : ctc->blank;
}

DEVICE double log_add(double a, double b, double c) {
  const double peak = a != a || b != b || c != c ? a + b + c : fmax(a, fmax(b, c));
  return peak == IMPOSSIBLE ? peak : peak + log(exp((T)(a - peak)) + exp((T)(b - peak)) + exp((T)(c - peak)));
}

// Where the row of a sample's step starts, among rows with an element for each state.
DEVICE int state_row(const Ctc* ctc, int n, int t) { return (n * ctc->steps + t) * (2 * ctc->width + 1); }

// A group for each step of each sample: the log probability of each state, and in the gradient those of the classes.
KERNEL ctc_emissions(UNIFORM Ctc ctc, GLOBAL const T* scores, GLOBAL const void* targets, GLOBAL T* emissions,
                     GLOBAL T* gradient) {
  SHARED T shared[GROUP];
  const int n = GROUP_ID / ctc.steps;
  const int t = GROUP_ID % ctc.steps;
  const int row = n * ctc.sample_stride + t * ctc.step_stride;
  Normalizer normalizer = normalize_scores(scores + row, ctc.softmax ? ctc.classes : 0, 1, shared);
  if (!ctc.softmax) normalizer.peak = normalizer.log_sum = 0;
  for (int s = LOCAL_ID; s <= 2 * ctc.width; s += GROUP) {
    emissions[state_row(&ctc, n, t) + s] = log_probability(normalizer, scores[row + class_of(&ctc, targets, n, s)]);
  }
  for (int c = LOCAL_ID; c < ctc.classes && gradient; c += GROUP) {
    gradient[row + c] = exp(log_probability(normalizer, scores[row + c]));
  }
}

// A group for each sample walks forwards, with its items across the states, and for a gradient as many walk backwards:
// the same walk over reversed steps and states. `paths` gets the log probability of arriving at each, before emitting.
KERNEL ctc_paths(UNIFORM Ctc ctc, GLOBAL const void* targets, GLOBAL const void* input_lengths,
                 GLOBAL const void* target_lengths, GLOBAL const T* emissions, GLOBAL double* paths,
                 GLOBAL double* totals, GLOBAL T* losses, GLOBAL Fault* fault) {
  const int n = GROUP_ID % ctc.batch;
  const int forward = GROUP_ID < ctc.batch;
  const int way = forward ? 1 : -1;
  const int steps = steps_of(&ctc, input_lengths, n, fault);
  const int states = states_of(&ctc, target_lengths, n, fault);
  GLOBAL double* arrivals = paths + (forward ? 0 : state_row(&ctc, ctc.batch, 0));
  for (int i = LOCAL_ID; i < states / 2; i += GROUP) {
    const double given = load_label(targets, ctc.target_type, n * ctc.width + i);
    const long label = (long)given;
    if (given != floor(given)) report(fault, fault_fractional_label, n * ctc.width + i, as_long(given), ctc.classes);
    if (label < 0 || label >= ctc.classes) report(fault, fault_ctc_label, n, label, ctc.classes);
    if (label == ctc.blank) report(fault, fault_ctc_blank, n, label, states / 2);
  }

  for (int done = 0; done < steps; ++done) {
    const int t = forward ? done : steps - 1 - done;
    for (int passed = LOCAL_ID; passed < states; passed += GROUP) {
      const int s = forward ? passed : states - 1 - passed;
      double arrival = passed < 2 ? 0 : IMPOSSIBLE;
      if (done > 0) {
        const int stay = state_row(&ctc, n, t - way) + s;
        const int walk = stay - way;
        const int skip = walk - way;
        const int may_skip = passed >= 2 && class_of(&ctc, targets, n, s) != class_of(&ctc, targets, n, s - 2 * way);
        arrival = log_add(arrivals[stay] + emissions[stay], passed >= 1 ? arrivals[walk] + emissions[walk] : IMPOSSIBLE,
                          may_skip ? arrivals[skip] + emissions[skip] : IMPOSSIBLE);
      }
      arrivals[state_row(&ctc, n, t) + s] = arrival;
    }
    BARRIER();
  }

  if (forward && LOCAL_ID == 0) {
    double total = states == 1 ? 0 : IMPOSSIBLE;
    if (steps > 0) {
      const int last = state_row(&ctc, n, steps - 1) + states - 1;
      total = log_add(arrivals[last] + emissions[last],
                      states > 1 ? arrivals[last - 1] + emissions[last - 1] : IMPOSSIBLE, IMPOSSIBLE);
    }
    totals[n] = total;
    losses[n] = total == IMPOSSIBLE && ctc.zero_infinity ? 0 : (T)-total;
  }
}

// A group for each step of each sample takes each class's posterior probability from the gradient. The first state of
// a label sums over all of its states, and the whole group over the blanks.
KERNEL ctc_gradient(UNIFORM Ctc ctc, GLOBAL const void* targets, GLOBAL const void* input_lengths,
                    GLOBAL const void* target_lengths, GLOBAL const T* emissions, GLOBAL const double* paths,
                    GLOBAL const double* totals, GLOBAL T* gradient, GLOBAL Fault* fault) {
  SHARED T shared[GROUP];
  const int n = GROUP_ID / ctc.steps;
  const int t = GROUP_ID % ctc.steps;
  const int counts = t < steps_of(&ctc, input_lengths, n, fault) && totals[n] != IMPOSSIBLE;
  const int states = counts ? states_of(&ctc, target_lengths, n, fault) : 0;
  GLOBAL T* row = gradient + n * ctc.sample_stride + t * ctc.step_stride;
  GLOBAL const T* emitted = emissions + state_row(&ctc, n, t);
  GLOBAL const double* before = paths + state_row(&ctc, n, t);
  GLOBAL const double* after = before + state_row(&ctc, ctc.batch, 0);

  for (int c = LOCAL_ID; c < ctc.classes && !counts; c += GROUP) row[c] = 0;
  for (int s = 2 * LOCAL_ID + 1; s < states; s += 2 * GROUP) {
    const int label = class_of(&ctc, targets, n, s);
    int first = 1;
    while (class_of(&ctc, targets, n, first) != label) first += 2;
    T posterior = 0;
    for (int other = s; other < states && first == s; other += 2) {
      if (class_of(&ctc, targets, n, other) != label) continue;
      posterior += exp((T)(before[other] + emitted[other] + after[other] - totals[n]));
    }
    if (first == s) row[label] -= posterior;
  }
  T blanks = 0;
  for (int s = 2 * LOCAL_ID; s < states; s += 2 * GROUP)
    blanks += exp((T)(before[s] + emitted[s] + after[s] - totals[n]));
  blanks = across_group(combine_add, blanks, shared);
  if (LOCAL_ID == 0 && counts) row[ctc.blank] -= blanks;
}
