// The sum over all alignments of a target with a sequence of steps, by the forward-backward algorithm.
#pragma once

#include <cstdint>

#include "plugins/losses/softmax_row.hpp"

namespace tenon {

template <class T>
struct Alignment {
  int64_t steps;
  int64_t stride;                   // from a step's row of scores, or of the gradient, to the next
  const T* scores;                  // one for each class
  const LogSoftmax<T>* normalizer;  // for each step
  T* gradient;                      // may be null
  const int64_t* target;
  int64_t length;
  int64_t blank;
};

/// The elements of workspace that align() needs.
int64_t alignment_workspace(int64_t steps, int64_t length);

/// Returns minus the log of the target's probability. If that is finite, it also subtracts from the gradient the
/// posterior probability of each class at each step.
double align(const Alignment<float>& problem, float* workspace);
double align(const Alignment<double>& problem, double* workspace);

}  // namespace tenon
