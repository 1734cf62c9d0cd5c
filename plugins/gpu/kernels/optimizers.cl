// The optimizers, as torch.optim defines them. The rate, the step and the scale are read on the device, so that a
// recorded launch serves every step.

// What a step's elements share.
typedef struct {
  T rate;
  T eps;
  T decay;   // adds the weight to the gradient
  T shrink;  // takes it from the weight
  T kept;    // of the gradient, in SGD's velocity
} Schedule;

DEVICE Schedule schedule_of(const Optimizer* o, double rate, double t) {
  Schedule s = {(T)rate, (T)o->eps, (T)(o->decoupled ? 0 : o->weight_decay),
                (T)(o->decoupled ? rate * o->weight_decay : 0), (T)(t == 1 || o->momentum == 0 ? 1 : 1 - o->dampening)};
  if (o->kind == optimizer_adagrad) s.rate = (T)(rate / (1 + (t - 1) * o->lr_decay));
  if (o->kind == optimizer_adam) {
    // rate * m^ / (sqrt(v^) + eps), with the corrections of both moments moved into the constants
    const double correction = sqrt(1 - pow(o->betas[1], t));
    s.rate = (T)(rate * correction / (1 - pow(o->betas[0], t)));
    s.eps = (T)(o->eps * correction);
  }
  return s;
}

// Updates the state a, b and c, and returns the direction in which the weight falls.
DEVICE T advance(const Optimizer* o, Schedule s, T g, T* a, T* b, T* c, int has_c) {
  const T momentum = (T)o->momentum;
  const T fresh = (T)(1 - o->smoothing);
  switch (o->kind) {
    case optimizer_sgd:  // a is the velocity
      *a = momentum * *a + s.kept * g;
      return o->nesterov ? g + momentum * *a : *a;
    case optimizer_adam:  // the mean, the mean square, and the largest of those
      *a += (T)(1 - o->betas[0]) * (g - *a);
      *b += (T)(1 - o->betas[1]) * (g * g - *b);
      *c = has_c ? combine(combine_max, *c, *b) : *b;
      return *a / (sqrt(*c) + s.eps);
    case optimizer_rmsprop:  // the mean square, the velocity and the mean
      *a += fresh * (g * g - *a);
      if (has_c) *c += fresh * (g - *c);
      *b = momentum * *b + g / (sqrt(*a - *c * *c) + s.eps);
      return *b;
    case optimizer_adagrad:  // the sum of squares
      *a += g * g;
      return g / (sqrt(*a) + s.eps);
    default: {  // Adadelta: the mean squares of the gradient and of the direction
      *a += fresh * (g * g - *a);
      const T direction = sqrt((*b + s.eps) / (*a + s.eps)) * g;
      *b += fresh * (direction * direction - *b);
      return direction;
    }
  }
}

// With `rows`, the gradient has only those rows of the weight [height, width], and -1 stands for none.
KERNEL update(int count, int height, int width, UNIFORM Optimizer o, GLOBAL const double* rate, GLOBAL const long* t,
              GLOBAL const double* scale, GLOBAL const long* rows, GLOBAL const T* gradient, GLOBAL T* weight,
              GLOBAL T* first, GLOBAL T* second, GLOBAL T* third, GLOBAL Fault* fault) {
  SHARED Schedule shared[1];
  if (LOCAL_ID == 0) shared[0] = schedule_of(&o, *rate, (double)*t);
  BARRIER();
  if (ITEM >= count) return;
  int i = ITEM;
  if (rows) {
    const long row = rows[ITEM / width];
    if (row >= height) report(fault, fault_index, ITEM / width, row, height);
    if (row < 0 || row >= height) return;
    i = (int)row * width + ITEM % width;
  }
  const Schedule s = shared[0];
  const T w = weight[i];
  T a = first ? first[i] : 0;
  T b = second ? second[i] : 0;
  T c = third ? third[i] : 0;
  const T direction = advance(&o, s, gradient[ITEM] * (T)*scale + s.decay * w, &a, &b, &c, third != 0);
  weight[i] = w - s.shrink * w - s.rate * direction;
  if (first) first[i] = a;
  if (second) second[i] = b;
  if (third) third[i] = c;
}
