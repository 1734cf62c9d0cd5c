// What the optimizers share. Each is two ops: the one that a session file names, whose expansion declares the state,
// and the update that it expands into.
#pragma once

#include <array>

#include "tenon/pack.hpp"

namespace tenon {

inline constexpr int max_slots = 3;
inline constexpr TypeSet reals = DType::float32 | DType::float64;

/// The inputs of an update op. Its outputs are the weight and then the slots.
enum UpdateInput { weight_input, gradient_input, rate_input, step_input, scale_input, rows_input, first_slot_input };

/// A run of elements of one weight, to be updated in place.
template <class T>
struct Elements {
  T* weight;
  const T* gradient;
  std::array<T*, max_slots> slots;  ///< the optimizer's state; null where absent
  int64_t count;
};

/// What changes from step to step.
struct Schedule {
  explicit Schedule(const Call& call)
      : rate(*call.in<double>(rate_input)),
        step(static_cast<double>(*call.in<int64_t>(step_input))),
        scale(*call.in<double>(scale_input)) {}

  double rate;
  double step;   ///< from 1
  double scale;  ///< multiplies the gradient
};

/// Starts the schema of an op with an optimizer's inputs and output.
Op optimizer_signature(Op op);

/// Defines the optimizer `name` and its update op, gives both the attributes that `settings` adds, and returns the
/// update op. `slots` makes the state for a weight, and checks the settings.
Op define_optimizer(const Pack& pack, const std::string& name, const char* doc, double default_rate, Op (*settings)(Op),
                    Values (*slots)(const Rule&));

/// An attribute that must not be negative.
double non_negative(const AttributeReader& node, const char* name);

/// The state of Adam and its kin, whose `betas` it checks.
Values moments(const Rule& r);

/// Lets the update work in place.
void prepare_update(const Prepare& p);

/// Calls `update` on runs of the weight's elements, in parallel: all of them, or the rows that the gradient has.
template <class T>
void update_elements(const Call& call, const std::function<void(const Elements<T>&)>& update);

}  // namespace tenon
