// What the loss's terms and the metrics have given over some batches, and the results that follow from it.
#pragma once

#include "core/train/step.hpp"

namespace tenon {

/// Of one term or metric.
struct Tally {
  Mean mean;
  std::vector<Tensor> arrays;  ///< in place of mean.sum, for a metric with a result op; float64
};

/// One for each of Recipe::measures().
using Tallies = std::vector<Tally>;

void add_tallies(Tallies& totals, const Tallies& more, const Recipe& recipe);

/// "loss" and each metric. What is no mean has the weight 1.
std::map<std::string, Mean> results_of(const Tallies& tallies, const TrainingSetup& setup);

}  // namespace tenon
