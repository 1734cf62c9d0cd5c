// The optimizers, as torch.optim defines them. Each formula serves float in vectors and double one number at a time.
#define HWY_TARGET_INCLUDE "plugins/optim/updates.cpp"
#include "plugins/common/any_real-inl.hpp"
#include "plugins/optim/optimizer.hpp"

#ifndef TENON_OPTIM_SETTINGS
#define TENON_OPTIM_SETTINGS
namespace tenon {

/// The attributes of any optimizer; each reads those that it has.
struct Settings {
  explicit Settings(const AttributeReader& node)
      : weight_decay(node.attribute_or("weight_decay", 0.0)),
        decoupled(node.attribute_or("decoupled_weight_decay", false)),
        eps(node.attribute_or("eps", 0.0)),
        momentum(node.attribute_or("momentum", 0.0)),
        dampening(node.attribute_or("dampening", 0.0)),
        nesterov(node.attribute_or("nesterov", false)),
        lr_decay(node.attribute_or("lr_decay", 0.0)),
        smoothing(node.attribute_or("alpha", node.attribute_or("rho", 0.0))),
        betas(node.attribute_or("betas", Floats{0, 0})) {}

  double weight_decay;
  bool decoupled;
  double eps;
  double momentum;
  double dampening;
  bool nesterov;
  double lr_decay;
  double smoothing;
  Floats betas;
};

}  // namespace tenon
#endif

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {

HWY_INLINE Vec root(Vec x) { return hn::Sqrt(x); }
inline double root(double x) { return std::sqrt(x); }

/// Calls formula(w, g, a, b, c) on the weight, its scaled gradient and the slots, and stores what it leaves in them.
template <class T, class F>
HWY_INLINE void for_elements(const Elements<T>& run, double scale, const F& formula) {
  using V = VecOf<T>;
  const V factor = splat_as<V>(scale);
  const Elements<T> at = run;
  const auto visit = [&](int64_t i, const auto& read, const auto& write) HWY_ATTR {
    const auto slot = [&](int k) HWY_ATTR { return at.slots[k] != nullptr ? read(at.slots[k] + i) : splat_as<V>(0); };
    V w = read(at.weight + i);
    V a = slot(0);
    V b = slot(1);
    V c = slot(2);
    formula(w, read(at.gradient + i) * factor, a, b, c);
    write(w, at.weight + i);
    if (at.slots[0] != nullptr) write(a, at.slots[0] + i);
    if (at.slots[1] != nullptr) write(b, at.slots[1] + i);
    if (at.slots[2] != nullptr) write(c, at.slots[2] + i);
  };
  if constexpr (std::is_same_v<T, float>) {
    for_vectors(at.count, [&](int64_t i, auto part) HWY_ATTR {
      visit(
          i, [&](const T* from) HWY_ATTR { return part.load(from); }, [&](V v, T* to) HWY_ATTR { part.store(v, to); });
    });
  } else {
    for (int64_t i = 0; i < at.count; ++i)
      visit(
          i, [](const T* from) { return *from; }, [](V v, T* to) { *to = v; });
  }
}

template <class T>
void sgd(const Elements<T>& run, const Settings& s, const Schedule& now) {
  using V = VecOf<T>;
  const V rate = splat_as<V>(now.rate);
  const V decay = splat_as<V>(s.weight_decay);
  const V momentum = splat_as<V>(s.momentum);
  const V kept = splat_as<V>(now.step == 1 || s.momentum == 0 ? 1 : 1 - s.dampening);
  const bool nesterov = s.nesterov;
  for_elements(run, now.scale, [=](V& w, V g, V& velocity, V&, V&) HWY_ATTR {
    g = g + decay * w;
    velocity = momentum * velocity + kept * g;
    w = w - rate * (nesterov ? g + momentum * velocity : velocity);
  });
}

template <class T>
void adam(const Elements<T>& run, const Settings& s, const Schedule& now) {
  using V = VecOf<T>;
  const V decay = splat_as<V>(s.decoupled ? 0 : s.weight_decay);
  const V shrink = splat_as<V>(s.decoupled ? now.rate * s.weight_decay : 0);
  const V new_mean = splat_as<V>(1 - s.betas[0]);
  const V new_square = splat_as<V>(1 - s.betas[1]);
  // rate * m^ / (sqrt(v^) + eps), with the corrections of both moments moved into the constants
  const double correction = std::sqrt(1 - std::pow(s.betas[1], now.step));
  const V rate = splat_as<V>(now.rate * correction / (1 - std::pow(s.betas[0], now.step)));
  const V eps = splat_as<V>(s.eps * correction);
  const bool amsgrad = run.slots[2] != nullptr;
  for_elements(run, now.scale, [=](V& w, V g, V& mean, V& square, V& largest) HWY_ATTR {
    g = g + decay * w;
    w = w - shrink * w;
    mean = mean + new_mean * (g - mean);
    square = square + new_square * (g * g - square);
    largest = amsgrad ? at_least(square, largest) : square;
    w = w - rate * mean / (root(largest) + eps);
  });
}

template <class T>
void rmsprop(const Elements<T>& run, const Settings& s, const Schedule& now) {
  using V = VecOf<T>;
  const V rate = splat_as<V>(now.rate);
  const V decay = splat_as<V>(s.weight_decay);
  const V momentum = splat_as<V>(s.momentum);
  const V fresh = splat_as<V>(1 - s.smoothing);
  const V eps = splat_as<V>(s.eps);
  const bool centered = run.slots[2] != nullptr;
  for_elements(run, now.scale, [=](V& w, V g, V& square, V& velocity, V& mean) HWY_ATTR {
    g = g + decay * w;
    square = square + fresh * (g * g - square);
    if (centered) mean = mean + fresh * (g - mean);
    velocity = momentum * velocity + g / (root(square - mean * mean) + eps);
    w = w - rate * velocity;
  });
}

template <class T>
void adagrad(const Elements<T>& run, const Settings& s, const Schedule& now) {
  using V = VecOf<T>;
  const V rate = splat_as<V>(now.rate / (1 + (now.step - 1) * s.lr_decay));
  const V decay = splat_as<V>(s.weight_decay);
  const V eps = splat_as<V>(s.eps);
  for_elements(run, now.scale, [=](V& w, V g, V& sum, V&, V&) HWY_ATTR {
    g = g + decay * w;
    sum = sum + g * g;
    w = w - rate * g / (root(sum) + eps);
  });
}

template <class T>
void adadelta(const Elements<T>& run, const Settings& s, const Schedule& now) {
  using V = VecOf<T>;
  const V rate = splat_as<V>(now.rate);
  const V decay = splat_as<V>(s.weight_decay);
  const V fresh = splat_as<V>(1 - s.smoothing);
  const V eps = splat_as<V>(s.eps);
  for_elements(run, now.scale, [=](V& w, V g, V& square, V& delta_square, V&) HWY_ATTR {
    g = g + decay * w;
    square = square + fresh * (g * g - square);
    const V delta = root((delta_square + eps) / (square + eps)) * g;
    delta_square = delta_square + fresh * (delta * delta - delta_square);
    w = w - rate * delta;
  });
}

}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

template <class T>
using Formula = void (*)(const Elements<T>&, const Settings&, const Schedule&);

template <class T>
void add_kernel(Op op, Formula<T> formula) {
  op.kernel(dtype_of<T>, [formula](Prepare& p) -> Run {
    prepare_update(p);
    return [formula, settings = Settings(p)](Call& call) {
      const Schedule now(call);
      update_elements<T>(call, [&](const Elements<T>& run) { formula(run, settings, now); });
    };
  });
}

void add_kernels(Op op, Formula<float> narrow, Formula<double> wide) {
  add_kernel(op, narrow);
  add_kernel(op, wide);
}

Value slot_if(bool wanted, const char* name, const Rule& r) { return wanted ? variable(name, r.input(0)) : Value(); }

Values sgd_slots(const Rule& r) {
  const double momentum = non_negative(r, "momentum");
  require(!r.attribute<bool>("nesterov") || (momentum > 0 && r.attribute<double>("dampening") == 0),
          "nesterov needs a momentum, and no dampening");
  return slot_if(momentum > 0, "momentum_buffer", r);
}

Op adam_settings(Op op, bool decoupled) {
  return op.attribute("betas", Floats{0.9, 0.999})
      .attribute("eps", 1e-8)
      .attribute("weight_decay", decoupled ? 0.01 : 0.0)
      .attribute("decoupled_weight_decay", decoupled)
      .attribute("amsgrad", false);
}

Values adam_slots(const Rule& r) {
  return moments(r).append(slot_if(r.attribute<bool>("amsgrad"), "max_exp_avg_sq", r));
}

Values rmsprop_slots(const Rule& r) {
  non_negative(r, "alpha");
  return {variable("square_avg", r.input(0)), slot_if(non_negative(r, "momentum") > 0, "momentum_buffer", r),
          slot_if(r.attribute<bool>("centered"), "grad_avg", r)};
}

Values adagrad_slots(const Rule& r) {
  non_negative(r, "lr_decay");
  return variable("sum", r.input(0), non_negative(r, "initial_accumulator_value"));
}

Values adadelta_slots(const Rule& r) {
  require(non_negative(r, "rho") <= 1, "rho is ", r.attribute<double>("rho"), ", but must be at most 1");
  return {variable("square_avg", r.input(0)), variable("acc_delta", r.input(0))};
}

}  // namespace

TENON_OPS(pack) {
  const auto sgd_settings = [](Op op) {
    return op.attribute("momentum", 0.0)
        .attribute("dampening", 0.0)
        .attribute("weight_decay", 0.0)
        .attribute("nesterov", false);
  };
  add_kernels(
      define_optimizer(pack, "SGD", "Gradient descent, with momentum or without.", 1e-3, sgd_settings, sgd_slots),
      TENON_DISPATCH(sgd<float>), HWY_STATIC_DISPATCH(sgd<double>));

  add_kernels(define_optimizer(
                  pack, "Adam", "Steps by the gradient's running mean over its root mean square.", 1e-3,
                  [](Op op) { return adam_settings(op, false); }, adam_slots),
              TENON_DISPATCH(adam<float>), HWY_STATIC_DISPATCH(adam<double>));
  add_kernels(define_optimizer(
                  pack, "AdamW", "Adam, with a decay that shrinks the weight directly.", 1e-3,
                  [](Op op) { return adam_settings(op, true); }, adam_slots),
              TENON_DISPATCH(adam<float>), HWY_STATIC_DISPATCH(adam<double>));

  const auto rmsprop_settings = [](Op op) {
    return op.attribute("alpha", 0.99)
        .attribute("eps", 1e-8)
        .attribute("weight_decay", 0.0)
        .attribute("momentum", 0.0)
        .attribute("centered", false);
  };
  add_kernels(define_optimizer(pack, "RMSprop", "Divides the gradient by its running root mean square.", 1e-2,
                               rmsprop_settings, rmsprop_slots),
              TENON_DISPATCH(rmsprop<float>), HWY_STATIC_DISPATCH(rmsprop<double>));

  const auto adagrad_settings = [](Op op) {
    return op.attribute("lr_decay", 0.0)
        .attribute("weight_decay", 0.0)
        .attribute("initial_accumulator_value", 0.0)
        .attribute("eps", 1e-10);
  };
  add_kernels(define_optimizer(pack, "Adagrad", "Divides the gradient by the root of the sum of its squares so far.",
                               1e-2, adagrad_settings, adagrad_slots),
              TENON_DISPATCH(adagrad<float>), HWY_STATIC_DISPATCH(adagrad<double>));

  const auto adadelta_settings = [](Op op) {
    return op.attribute("rho", 0.9).attribute("eps", 1e-6).attribute("weight_decay", 0.0);
  };
  add_kernels(define_optimizer(pack, "Adadelta",
                               "Scales the gradient by the size of earlier steps over that of earlier gradients.", 1.0,
                               adadelta_settings, adadelta_slots),
              TENON_DISPATCH(adadelta<float>), HWY_STATIC_DISPATCH(adadelta<double>));
}

}  // namespace tenon
#endif
