// tenon._native.TrainingSession. training.cpp has its steps and its weights, and fit.cpp its loops.
#pragma once

#include <mutex>

#include "frontend/python/arrays.hpp"
#include "frontend/python/gil.hpp"
#include "frontend/train/stepper.hpp"
#include "tenon/tuning.hpp"

namespace tenon::python {

class Training {
 public:
  Training(const Model& model, const SessionFile& settings)
      : session(without_gil([&] { return open_training(model, settings.options, settings.training); })),
        stepper(settings.loop),
        options(settings.options) {}

  /// Calls f without the GIL, and so makes Python's threads take turns itself.
  template <class F>
  auto locked(F f) {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    return f();
  }

  /// A fetched value may need inputs that the loss does not.
  template <class F>
  auto with_batch(nb::handle arrays, bool fetches, F f) {
    Borrower borrower;
    std::vector<ValueInfo> expected = session.inputs();
    if (fetches) expected.insert(expected.end(), session.model_inputs().begin(), session.model_inputs().end());
    const Tensors batch = borrower.borrow_all(arrays, expected, Borrower::Others::ignore);
    return locked([&] { return f(batch); });
  }

  template <class F>
  void between_steps(F f) {
    locked([&] {
      stepper.require_between_steps();
      f();
    });
  }

  TrainingSession session;
  Stepper stepper;
  const SessionOptions options;
  std::string learned;  ///< from the last table that it was fitted to

 private:
  std::recursive_mutex mutex_;  ///< a signal handler may use the session inside fit()
};

void bind_training(nb::module_& module);
void bind_fit(nb::class_<Training>& training);

}  // namespace tenon::python
