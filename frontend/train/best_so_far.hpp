// The best validation result of a run, which `best` and `early_stopping` follow.
#pragma once

#include <cmath>
#include <optional>

#include "frontend/data/json.hpp"
#include "frontend/train/checkpoint.hpp"
#include "tenon/session_file.hpp"

namespace tenon {

class BestSoFar {
 public:
  explicit BestSoFar(Monitor monitor) : monitor_(std::move(monitor)) {}

  const std::optional<double>& value() const { return value_; }
  /// 0 if it is not known.
  int64_t step() const { return step_; }
  int64_t validations_since() const { return stale_; }
  bool is_out_of_patience() const { return monitor_.patience > 0 && stale_ >= monitor_.patience; }

  /// A result that is better by no more than min_delta does not improve.
  bool is_improved_by(double result, bool maximizes) const {
    return std::isfinite(result) && (!value_ || (maximizes ? result - *value_ : *value_ - result) > monitor_.min_delta);
  }

  void improve(double result, int64_t step) {
    value_ = result;
    step_ = step;
    stale_ = 0;
  }

  void stay() { ++stale_; }

  void save(Safetensors& checkpoint) const {
    if (!value_) return;
    checkpoint.metadata[value_key()] = to_text(Json(*value_));
    checkpoint.metadata[stale_key] = to_text(stale_);
    checkpoint.metadata[step_key] = to_text(step_);
  }

  void restore(const Safetensors& checkpoint, int64_t steps_done) {
    if (!checkpoint.metadata.contains(value_key())) return;
    value_ = saved(checkpoint, value_key()).as_real();
    stale_ = saved(checkpoint, stale_key).as_integer();
    step_ = saved_or(checkpoint, step_key, "0").as_integer();
    require(stale_ >= 0 && stale_ <= steps_done, "the checkpoint counts ", stale_, " validations in ", steps_done,
            " steps");
  }

 private:
  static constexpr const char* stale_key = "validations since the best";
  static constexpr const char* step_key = "step of the best";
  std::string value_key() const { return "best " + monitor_.metric; }

  Monitor monitor_;
  std::optional<double> value_;
  int64_t step_ = 0;
  int64_t stale_ = 0;
};

}  // namespace tenon
