// Training in a loop of the caller's own, under the keys `schedule` and `accumulate`.
#pragma once

#include "tenon/session_file.hpp"

namespace tenon {

class Stepper {
 public:
  explicit Stepper(LoopOptions loop) : loop_(std::move(loop)) {}

  /// Takes one batch, and updates the weights if it is the last of its step.
  double step(TrainingSession& session, const Tensors& batch) { return step(session, batch, {}).loss; }

  StepResult step(TrainingSession& session, const Tensors& batch, const std::vector<std::string>& fetch) {
    require(loop_.steps > 0 || !loop_.schedule.needs_total(), "step() needs steps=, the length of the schedule");
    require(loop_.schedule.type != Schedule::Type::plateau,
            "the schedule 'plateau' follows validations, so it needs fit()");
    if (pending_ + 1 < loop_.accumulate) return accumulate(session, batch, fetch);
    session.set_rate_factor(loop_.schedule.factor(session.steps_done(), loop_.steps));
    StepResult result = session.step(batch, fetch);
    pending_ = 0;
    return result;
  }

  /// Adds a batch to the coming step, however many that has.
  StepResult accumulate(TrainingSession& session, const Tensors& batch, const std::vector<std::string>& fetch) {
    StepResult result = session.accumulate(batch, fetch);
    ++pending_;
    return result;
  }

  void require_between_steps() const {
    require(pending_ == 0, "a step is under way: it has ", pending_, " of its ",
            std::max(loop_.accumulate, pending_ + 1), " batches");
  }

 private:
  LoopOptions loop_;
  int64_t pending_ = 0;  ///< batches of the coming step
};

}  // namespace tenon
