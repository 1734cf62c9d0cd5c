// The innermost part of an elementwise op: a loop over dense arrays, which knows nothing of shapes or threads.
#pragma once

#include <cstdint>

namespace tenon {

/// The op's attributes, as numbers.
struct Parameters {
  double alpha = 0;
  double beta = 0;
};

/// The output may be one of the inputs.
using Loop = void (*)(const void* const* inputs, void* output, int64_t count, Parameters parameters);

/// The float32 loops of functions that the compiler cannot vectorize. For Gelu, alpha = 1 picks the tanh form.
struct VectorLoops {
  Loop exp, log, sin, cos, erf, sigmoid, tanh, softplus, elu, swish, gelu, gelu_slope;
};

const VectorLoops& vector_loops();

}  // namespace tenon
