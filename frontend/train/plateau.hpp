// The drops of the schedule `plateau`, by the rules of PyTorch's ReduceLROnPlateau.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "frontend/data/json.hpp"
#include "tenon/session_file.hpp"

namespace tenon {

class PlateauDrops {
 public:
  PlateauDrops() = default;
  explicit PlateauDrops(const std::string& saved) {
    const Setting state = parse_json(saved);
    factor_ = state["factor"].as_real();
    if (state["best"]) best_ = state["best"].as_real();
    stale_ = state["stale"].as_integer();
    cooling_ = state["cooling"].as_integer();
  }

  std::string saved() const {
    const Json best = best_ ? Json(*best_) : Json();
    return to_text(Json::object({{"factor", factor_}, {"best", best}, {"stale", stale_}, {"cooling", cooling_}}));
  }

  /// What multiplies the optimizer's rate.
  double factor() const { return factor_; }

  /// Takes a validation's result, and returns whether the factor dropped.
  bool note(const Plateau& rule, double result, bool maximizes, double rate) {
    const double margin = best_ ? rule.threshold * std::abs(*best_) : 0;
    const bool improves = std::isfinite(result) && (!best_ || (maximizes ? result - *best_ : *best_ - result) > margin);
    if (improves) best_ = result;
    stale_ = improves || cooling_ > 0 ? 0 : stale_ + 1;
    if (cooling_ > 0) --cooling_;
    if (stale_ <= rule.patience) return false;

    stale_ = 0;
    cooling_ = rule.cooldown;
    const double lower = std::max(factor_ * rule.factor, rate > 0 ? rule.min_lr / rate : 0);
    const bool drops = lower < factor_;
    if (drops) factor_ = lower;
    return drops;
  }

 private:
  double factor_ = 1;
  std::optional<double> best_;
  int64_t stale_ = 0;    ///< validations since the best, or since the last drop
  int64_t cooling_ = 0;  ///< validations that are still not counted
};

}  // namespace tenon
