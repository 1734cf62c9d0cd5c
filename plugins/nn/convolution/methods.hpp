// The float32 kernels of convolution on channels-last images. Their results do not depend on the number of threads.
#pragma once

#include <cmath>

#include "plugins/common/thread_work.hpp"
#include "plugins/common/window.hpp"

namespace tenon {

/// Filter weights that are worth a thread to put in another order. Each lies on a cache line of its own on one side.
inline constexpr int64_t min_thread_reordering = min_thread_elements / 2;

/// What Winograd's method needs to know to transform a filter.
struct WinogradForm {
  /// Of each phase along an axis, padded with zeros.
  int64_t taps() const { return size <= 3 * stride ? 3 : 5; }
  /// The outputs of a tile along an axis.
  int64_t side() const { return 7 - taps(); }

  int axes = 0;  // 0 for the other methods
  int64_t size = 0;
  int64_t stride = 1;
  bool adjoint = false;  // maps the convolution's outputs to its inputs
};

/// Of filters [groups * outputs, inputs, taps], as ONNX stores them.
struct FilterShape {
  int64_t input_channels() const { return groups * inputs; }
  int64_t output_channels() const { return groups * outputs; }
  int64_t depth() const { return taps * inputs; }
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }

  int64_t groups;
  int64_t outputs;  // per group
  int64_t inputs;   // per group
  int64_t taps;
  WinogradForm form = {};
};

/// scale * f(x) + shift, where f has the parameters a and b.
struct ConvActivation {
  enum class Kind {
    clip,        // to [a, b]
    hard_swish,  // x clip(a x + b, 0, 1)
    leaky_relu,  // with the slope a
    swish,       // x sigmoid(a x)
    sigmoid,
    gelu,  // by its tanh form, unless a is 0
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
  bool bf16 = false;  ///< the product method rounds its operands
  /// What the kernels read in place of the padding: a row of the window, or a pixel of the output.
  std::vector<float> zeros =
      std::vector<float>(std::max(filter.input_channels() * window.columns().size, filter.output_channels()));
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
const ConvMethod& product_method(bool bf16 = false);
/// For filters that are depthwise.
const ConvMethod& depthwise_method();
/// The better of those two. Winograd's is in winograd.hpp.
inline const ConvMethod& plain_method(const FilterShape& filter, bool bf16) {
  return filter.is_depthwise() ? depthwise_method() : product_method(bf16);
}

/// The product method for some output pixels, on the calling thread. Here y and the residual hold only those.
void convolve_pixels(const Convolution& conv, const ConvOperands& in, Span pixels);
/// The depthwise method likewise. Here x holds the input pixels from `first_input` on.
void convolve_depthwise_pixels(const Convolution& conv, const ConvOperands& in, Span pixels, int64_t first_input);

/// Adds what some output pixels give to the gradient of depthwise filters, held as [taps, channels].
void add_depthwise_filter_gradient(const Convolution& conv, Span pixels, const float* x, const float* dy, float* sums);

int64_t filter_gradient_scratch_size(const Convolution& conv);
void filter_gradient(const Convolution& conv, const float* x, const float* dy, float* dfilter, float* scratch);

}  // namespace tenon
