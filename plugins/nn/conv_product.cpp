// Convolution and its filter gradient as matrix products. Windows are unfolded a block at a time, which stays in cache.
#include "plugins/common/product.hpp"
#include "plugins/nn/conv_methods.hpp"
#include "plugins/nn/fold.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// Multiplications that are worth a thread.
constexpr int64_t min_thread_work = 1 << 17;
constexpr int64_t line_floats = 16;

int64_t depth_of(const FilterShape& filter) { return filter.taps * filter.inputs; }

/// The windows of one group's channels, as the rows of a matrix.
class Patches {
 public:
  explicit Patches(const Convolution& conv) : conv_(conv) {
    const auto& axes = conv.window.axes();
    const bool pointwise = std::all_of(axes.begin(), axes.end(), [](const WindowAxis& axis) {
      return axis.size == 1 && axis.stride == 1 && axis.input == axis.output;
    });
    // Long rows take an odd number of cache lines, so that they fall into different sets.
    const int64_t depth = depth_of(conv.filter);
    if (!pointwise) stride_ = depth < 4 * line_floats ? depth : (ceil_div(depth, line_floats) | 1) * line_floats;
  }

  /// The floats that a row takes in a buffer: none if the windows are the pixels.
  int64_t stride() const { return stride_; }

  Matrix<float> rows(const float* x, int64_t group, Span pixels, float* buffer) const {
    const int64_t channels = conv_.filter.input_channels();
    x += group * conv_.filter.inputs;
    if (stride_ == 0) return {x + pixels.begin * channels, channels};
    constexpr int64_t bytes = sizeof(float);
    unfold(conv_.window, pixels, reinterpret_cast<const std::byte*>(x), channels * bytes, conv_.filter.inputs * bytes,
           reinterpret_cast<std::byte*>(buffer), stride_ * bytes);
    return {buffer, stride_};
  }

 private:
  const Convolution& conv_;
  int64_t stride_ = 0;
};

int64_t group_size(const FilterShape& filter) { return packed_size(depth_of(filter), filter.outputs); }

/// Each group becomes a packed matrix with a row per tap and input channel.
void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  const int64_t width = packed_panel_width();
  const int64_t depth = depth_of(filter);
  const int64_t panels = ceil_div(filter.outputs, width);
  parallel_for(filter.groups * panels, ceil_div(min_thread_work / 16, depth * width + 1),
               [&](int64_t begin, int64_t end) {
                 for (int64_t panel = begin; panel < end; ++panel) {
                   const int64_t first = panel % panels * width;
                   const int64_t count = std::min(width, filter.outputs - first);
                   const float* source = from + (panel / panels * filter.outputs + first) * depth;
                   for (int64_t input = 0; input < filter.inputs; ++input) {
                     for (int64_t tap = 0; tap < filter.taps; ++tap, ++source) {
                       float* row = packed + (panel * depth + tap * filter.inputs + input) * width;
                       for (int64_t i = 0; i < count; ++i) row[i] = source[i * depth];
                       std::fill(row + count, row + width, 0.0F);
                     }
                   }
                 }
               });
}

/// The most pixels in a block. Filters that do not stay in the L2 cache need more, to pay for their loads.
int64_t block_rows(const FilterShape& filter) {
  constexpr int64_t cached_filter = 1 << 16;
  return group_size(filter) <= cached_filter ? 48 : 144;
}

void multiply_block(const Convolution& conv, const ConvOperands& in, Matrix<float> patches, int64_t group, Span pixels,
                    Span outputs) {
  const FilterShape& filter = conv.filter;
  const int64_t channel = group * filter.outputs + outputs.begin;
  const int64_t corner = pixels.begin * filter.output_channels() + channel;
  Product<float> product{pixels.size(), outputs.size(), depth_of(filter), patches};
  product.b = Matrix<float>::from_packed(in.packed_filter + group * group_size(filter) + outputs.begin * product.k);
  product.c = in.y + corner;
  product.c_stride = filter.output_channels();
  if (in.bias != nullptr) product.bias = in.bias + channel;
  if (in.residual != nullptr) product.residual = in.residual + corner;
  if (conv.activation.is_relu()) product.activation = Activation::relu;
  multiply_serial(product);
  if (!conv.activation.is_relu()) activate(conv.activation, product.c, product.m, product.n, product.c_stride);
}

int64_t buffer_size(const Convolution& conv) {
  return round_up(std::min(block_rows(conv.filter), conv.pixels()) * Patches(conv).stride(), line_floats);
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  const FilterShape& filter = conv.filter;
  const Patches patches(conv);
  const int64_t pixels = conv.pixels();
  const int64_t width = packed_panel_width();
  const int64_t panels = ceil_div(filter.outputs, width);
  // Loading a weight costs about as much as using it 8 times.
  const int64_t work = (pixels + 8) * depth_of(filter) * filter.output_channels();
  const int64_t threads = std::clamp<int64_t>(work / min_thread_work, 1, thread_count());
  // Threads share the smaller operand, and divide the larger.
  const int64_t across = filter.groups == 1 && pixels < filter.outputs ? std::min(threads, panels) : 1;
  const int64_t down = threads / across;

  run_team(static_cast<int>(down * across), [&](const Team& team) {
    float* buffer = in.scratch + team.index * buffer_size(conv);
    for (int64_t part = team.index; part < down * across; part += team.size) {
      const Span outputs{panels * (part % across) / across * width,
                         std::min(panels * (part % across + 1) / across * width, filter.outputs)};
      const int64_t end = pixels * (part / across + 1) / down;
      for (int64_t pixel = pixels * (part / across) / down; pixel < end;) {
        constexpr int64_t tile_rows = 6;
        const int64_t even = ceil_div(end - pixel, ceil_div(end - pixel, block_rows(filter)));
        const Span block{pixel, std::min(pixel + round_up(even, tile_rows), end)};
        for (int64_t group = 0; group < filter.groups; ++group) {
          multiply_block(conv, in, patches.rows(in.x, group, block, buffer), group, block, outputs);
        }
        pixel = block.end;
      }
    }
  });
}

/// The filter gradient is a sum over the pixels. It is taken in parts, whose number depends only on the shapes.
struct GradientPlan {
  explicit GradientPlan(const Convolution& conv)
      : patches(conv), size(depth_of(conv.filter) * conv.filter.output_channels()) {
    constexpr int64_t max_parts = 16;
    constexpr int64_t max_partial_sums = 1 << 19;  // beyond this, the products are large enough to be split instead
    const int64_t by_work = std::min(conv.pixels() / block, conv.pixels() * size / min_thread_work);
    const int64_t wanted = std::min({by_work, max_parts, max_partial_sums / std::max<int64_t>(size, 1)});
    while (2 * parts <= wanted) parts *= 2;
  }

  static constexpr int64_t block = 192;
  Patches patches;
  int64_t size;
  int64_t parts = 1;
};

/// `sums` is [taps, inputs, output channels].
void add_filter_gradient(const Convolution& conv, const Patches& patches, Span pixels, const float* x, const float* dy,
                         float* sums, float* buffer) {
  const FilterShape& filter = conv.filter;
  if (filter.is_depthwise()) return add_depthwise_filter_gradient(conv, pixels, x, dy, sums);
  const int64_t channels = filter.output_channels();
  for (int64_t first = pixels.begin; first < pixels.end; first += GradientPlan::block) {
    const Span block{first, std::min(first + GradientPlan::block, pixels.end)};
    for (int64_t group = 0; group < filter.groups; ++group) {
      Product<float> product{depth_of(filter), filter.outputs, block.size()};
      product.a = patches.rows(x, group, block, buffer).transposed();
      product.b = {dy + first * channels + group * filter.outputs, channels};
      product.c = sums + group * filter.outputs;
      product.c_stride = channels;
      product.accumulate = true;
      multiply(product);
    }
  }
}

}  // namespace

const ConvMethod& product_method() {
  static constexpr ConvMethod method{
      [](const FilterShape& filter) { return filter.groups * group_size(filter); }, pack_filter,
      [](const Convolution& conv) { return thread_count() * buffer_size(conv); }, convolve};
  return method;
}

int64_t filter_gradient_scratch_size(const Convolution& conv) {
  const GradientPlan plan(conv);
  return plan.parts * plan.size + thread_count() * GradientPlan::block * plan.patches.stride();
}

void filter_gradient(const Convolution& conv, const float* x, const float* dy, float* dfilter, float* scratch) {
  const GradientPlan plan(conv);
  const auto sum_parts = [&](int64_t begin, int64_t end, int thread) {
    float* buffer = scratch + plan.parts * plan.size + thread * GradientPlan::block * plan.patches.stride();
    for (int64_t part = begin; part < end; ++part) {
      const Span pixels{conv.pixels() * part / plan.parts, conv.pixels() * (part + 1) / plan.parts};
      std::fill_n(scratch + part * plan.size, plan.size, 0.0F);
      add_filter_gradient(conv, plan.patches, pixels, x, dy, scratch + part * plan.size, buffer);
    }
  };
  if (plan.parts == 1) {
    sum_parts(0, 1, 0);
  } else {
    parallel_for(plan.parts, 1, sum_parts);
  }

  const FilterShape& filter = conv.filter;
  const int64_t outputs = filter.output_channels();
  parallel_for(filter.inputs, ceil_div(min_thread_work / 16, filter.taps * outputs), [&](int64_t begin, int64_t end) {
    for (int64_t input = begin; input < end; ++input) {
      for (int64_t tap = 0; tap < filter.taps; ++tap) {
        float* row = scratch + (tap * filter.inputs + input) * outputs;
        for (int64_t part = 1; part < plan.parts; ++part) {
          for (int64_t i = 0; i < outputs; ++i) row[i] += row[part * plan.size + i];
        }
        for (int64_t i = 0; i < outputs; ++i) dfilter[(i * filter.inputs + input) * filter.taps + tap] = row[i];
      }
    }
  });
}

}  // namespace tenon
