// The argument of the vector kernel of EdgeSum, which is the same type for every target.
#pragma once

#include <cstdint>

namespace tenon {

/// Row r of y sums the edges [ends[r - 1], ends[r]), each a row of x times its weight.
struct EdgeLists {
  const float* x;
  int64_t rows;
  int64_t width;
  const int64_t* ends;
  const int64_t* sources;
  const float* weights;  // or null
  int64_t edges;
  float* y;
};

}  // namespace tenon
