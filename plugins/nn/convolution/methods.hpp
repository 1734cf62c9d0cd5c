// The float32 kernels of convolution on channels-last images. Their results do not depend on the number of threads.
#pragma once

#include <cmath>

#include "plugins/common/window.hpp"

namespace tenon {

/// Of filters [groups * outputs, inputs, taps], as ONNX stores them.
struct FilterShape {
  int64_t input_channels() const { return groups * inputs; }
  int64_t output_channels() const { return groups * outputs; }
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }

  int64_t groups;
  int64_t outputs;  // per group
  int64_t inputs;   // per group
  int64_t taps;
};

/// scale * f(x) + shift, where f has the parameters a and b.
struct ConvActivation {
  enum class Kind {
    clip,        // to [a, b]
    hard_swish,  // x clip(a x + b, 0, 1)
    leaky_relu,  // with the slope a
    swish,       // x sigmoid(a x)
    sigmoid,
  };

  bool only_clips() const { return kind == Kind::clip && scale == 1 && shift == 0; }
  bool is_identity() const { return only_clips() && a == -INFINITY && b == INFINITY; }

  Kind kind = Kind::clip;
  float a = -INFINITY;
  float b = INFINITY;
  float scale = 1;
  float shift = 0;
};

struct Convolution {
  int64_t pixels() const { return window.images() * window.output_pixels(); }

  Window window;
  FilterShape filter;
  ConvActivation activation = {};
  /// What the kernels read in place of the padding: a row of the window.
  std::vector<float> zeros = std::vector<float>(filter.input_channels() * window.columns().size);
};

/// y = activation(x * filter + bias + residual). The bias and the residual may be null.
struct ConvOperands {
  const float* x;
  const float* packed_filter;
  const float* bias;
  const float* residual;
  float* y;
};

/// One way to compute a convolution. Sizes count floats.
struct ConvMethod {
  int64_t (*packed_size)(const FilterShape&);
  void (*pack)(const FilterShape&, const float* filter, float* packed);
  void (*run)(const Convolution&, const ConvOperands&);
};

/// Multiplies blocks of windows by the filters. It serves every convolution.
const ConvMethod& product_method();
/// For filters that are depthwise.
const ConvMethod& depthwise_method();
/// For 3 x 3 filters in one group, with strides and dilations of 1. It needs a quarter of the multiplications.
const ConvMethod& winograd_method();
bool winograd_can_run(const Window& window, const FilterShape& filter);
/// With fewer inputs or outputs, its transforms cost more than they save.
inline constexpr int64_t winograd_min_channels = 16;
/// With fewer outputs, loading its filters, which are 4 times as large, takes longer than using them.
inline constexpr int64_t winograd_min_pixels = 128;

/// The product method for some output pixels, on the calling thread.
void convolve_pixels(const Convolution& conv, const ConvOperands& in, Span pixels);
/// The depthwise method likewise. Here x holds the input pixels from `first_input` on, and y only these outputs.
void convolve_depthwise_pixels(const Convolution& conv, const ConvOperands& in, Span pixels, int64_t first_input);

/// Adds what some output pixels give to the gradient of depthwise filters, held as [taps, channels].
void add_depthwise_filter_gradient(const Convolution& conv, Span pixels, const float* x, const float* dy, float* sums);

/// Writes the filter gradient as the sum of `parts` arrays [taps, inputs, outputs], for at least as many tiles.
void winograd_filter_gradient(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums);

int64_t filter_gradient_scratch_size(const Convolution& conv);
void filter_gradient(const Convolution& conv, const float* x, const float* dy, float* dfilter, float* scratch);

}  // namespace tenon
