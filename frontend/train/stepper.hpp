// Training in a loop of the caller's own, under the keys `schedule` and `accumulate`.
#pragma once

#include "tenon/session_file.hpp"

namespace tenon {

class Stepper {
 public:
  explicit Stepper(LoopOptions loop) : loop_(std::move(loop)) {}

  /// Takes one batch, and updates the weights if it is the last of its step.
  double step(TrainingSession& session, const Tensors& batch) {
    require(loop_.steps > 0 || !loop_.schedule.needs_total(), "step() needs steps=, the length of the schedule");
    const bool updates = pending_ + 1 == loop_.accumulate;
    session.set_rate_factor(loop_.schedule.factor(session.steps_done(), loop_.steps));
    const double loss = updates ? session.step(batch) : session.accumulate(batch);
    pending_ = updates ? 0 : pending_ + 1;
    return loss;
  }

  void require_between_steps() const {
    require(pending_ == 0, "a step is under way: it has ", pending_, " of its ", loop_.accumulate, " batches");
  }

 private:
  LoopOptions loop_;
  int64_t pending_ = 0;  ///< batches of the coming step
};

}  // namespace tenon
