// The softmax of one row of scores.
#pragma once

#include <cstdint>

namespace tenon {

/// Turns a score of the row into its log probability. The two terms stay apart, since their sum would round away the
/// small one when the scores are large.
template <class T>
struct LogSoftmax {
  T operator()(T score) const { return (score - highest) - log_sum; }

  T highest;
  T log_sum;
};

/// Also writes `scale` times the probabilities to `scaled`, unless that is null.
LogSoftmax<float> softmax_row(const float* scores, int64_t count, float scale, float* scaled);
LogSoftmax<double> softmax_row(const double* scores, int64_t count, double scale, double* scaled);

void exp_row(const float* x, int64_t count, float* y);
void exp_row(const double* x, int64_t count, double* y);

}  // namespace tenon
