// Convolution and its filter gradient as matrix products. Both go through the pixels in blocks that stay in cache.
#include <utility>

#include "plugins/common/product.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/convolution/fold.hpp"
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// Filter weights that are worth a thread to put in another order. Each lies on a cache line of its own on one side.
constexpr int64_t min_thread_reordering = min_thread_elements / 2;
constexpr int64_t line_floats = 16;

int64_t depth_of(const FilterShape& filter) { return filter.taps * filter.inputs; }

bool is_pointwise(const Window& window) {
  return std::all_of(window.axes().begin(), window.axes().end(), [](const WindowAxis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.input == axis.output;
  });
}

/// The windows of one group's channels, as the rows of a matrix.
class Patches {
 public:
  explicit Patches(const Convolution& conv) : conv_(conv) {
    // Long rows take an odd number of cache lines, so that they fall into different sets.
    const int64_t depth = depth_of(conv.filter);
    if (!is_pointwise(conv.window))
      stride_ = depth < 4 * line_floats ? depth : (ceil_div(depth, line_floats) | 1) * line_floats;
  }

  Matrix<float> rows(const float* x, int64_t group, Span pixels) const {
    const int64_t channels = conv_.filter.input_channels();
    x += group * conv_.filter.inputs;
    if (stride_ == 0) return {x + pixels.begin * channels, channels};
    float* buffer = thread_workspace<float>(pixels.size() * stride_);
    constexpr int64_t bytes = sizeof(float);
    unfold(conv_.window, pixels, reinterpret_cast<const std::byte*>(x), channels * bytes, conv_.filter.inputs * bytes,
           reinterpret_cast<std::byte*>(buffer), stride_ * bytes);
    return {buffer, stride_};
  }

 private:
  const Convolution& conv_;
  int64_t stride_ = 0;  // of the copied rows; 0 if the windows are the pixels
};

int64_t group_size(const FilterShape& filter) { return packed_size(depth_of(filter), filter.outputs); }

/// Each group becomes a packed matrix with a row per tap and input channel.
void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  const int64_t width = packed_panel_width();
  const int64_t depth = depth_of(filter);
  const int64_t panels = ceil_div(filter.outputs, width);
  parallel_for(filter.groups * panels, ceil_div(min_thread_reordering, depth * width + 1),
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

/// Lists where the windows of a block of pixels lie, as an IndirectProduct wants it. A segment is one tap; but with few
/// channels it is a row of taps, which is copied if the image's edge cuts it.
class WindowLister {
 public:
  explicit WindowLister(const Convolution& conv)
      : conv_(conv), axis_(conv.window.columns()), pointwise_(is_pointwise(conv.window)) {
    constexpr int64_t short_segment = 32;
    // Filters that do not stay in the L2 cache need more pixels to pay for their loads.
    constexpr int64_t cached_filter = 1 << 15;
    const FilterShape& filter = conv.filter;
    const bool by_rows = filter.groups == 1 && axis_.dilation == 1 && filter.inputs < short_segment;
    run_ = by_rows ? axis_.size : 1;
    block = std::min(group_size(filter) <= cached_filter ? 8 * conv_tile_rows : 32 * conv_tile_rows, conv.pixels());
    segments = filter.taps / run_;
    depth = run_ * filter.inputs;
  }

  const float* const* list(const float* x, Span pixels) const {
    const float** sources = thread_workspace<const float*>(pixels.size() * segments);
    const int64_t channels = conv_.filter.input_channels();
    if (pointwise_) {
      for (int64_t i = 0; i < pixels.size(); ++i) sources[i] = x + (pixels.begin + i) * channels;
      return sources;
    }
    float* copies = thread_workspace<float>(run_ > 1 ? pixels.size() * segments * depth : 0);
    conv_.window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) {
      const float** next = sources + (line.first_pixel + line.columns.begin - pixels.begin);
      for (int64_t row = 0; row < conv_.window.row_taps(); ++row) {
        const float* input = line.sources[row] < 0 ? nullptr : x + (line.image_start + line.sources[row]) * channels;
        for (int64_t tap = 0; tap < axis_.size; tap += run_, next += pixels.size()) {
          list_segments(input, axis_.source(line.columns.begin, tap), line.columns.size(), next, copies);
        }
      }
    });
    return sources;
  }

  int64_t block, segments, depth;

 private:
  /// For `count` adjacent pixels, of which the first reads an input row from position `at` on.
  void list_segments(const float* input, int64_t at, int64_t count, const float** sources, float*& copies) const {
    const int64_t channels = conv_.filter.input_channels();
    const int64_t width = input != nullptr ? axis_.input : 0;
    for (int64_t i = 0; i < count; ++i, at += axis_.stride) {
      if (at >= 0 && at + run_ <= width) {
        sources[i] = input + at * channels;
        continue;
      }
      sources[i] = conv_.zeros.data();
      const Span inside{std::max<int64_t>(at, 0), std::min(at + run_, width)};
      if (inside.size() <= 0) continue;
      std::fill_n(copies, depth, 0.0F);
      std::copy_n(input + inside.begin * channels, inside.size() * channels, copies + (inside.begin - at) * channels);
      sources[i] = std::exchange(copies, copies + depth);
    }
  }

  const Convolution& conv_;
  WindowAxis axis_;
  bool pointwise_;
  int64_t run_;  // taps in a segment
};

/// Computes some outputs of each group at some pixels.
void convolve_part(const Convolution& conv, const ConvOperands& in, Span pixels, Span outputs) {
  const WindowLister lister(conv);
  const FilterShape& filter = conv.filter;
  IndirectProduct product{0, outputs.size(), lister.segments, lister.depth};
  product.stride = filter.output_channels();
  product.activation = conv.activation;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += product.rows) {
    product.rows = block_end({pixel, pixels.end}, lister.block) - pixel;
    product.sources = lister.list(in.x, {pixel, pixel + product.rows});
    for (int64_t group = 0; group < filter.groups; ++group) {
      const int64_t channel = group * filter.outputs + outputs.begin;
      product.offset = group * filter.inputs;
      product.filter = in.packed_filter + group * group_size(filter) + outputs.begin * depth_of(filter);
      product.y = in.y + pixel * product.stride + channel;
      if (in.bias != nullptr) product.bias = in.bias + channel;
      if (in.residual != nullptr) product.residual = in.residual + pixel * product.stride + channel;
      multiply_indirect(product);
    }
  }
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  const FilterShape& filter = conv.filter;
  const int64_t pixels = conv.pixels();
  const int64_t weights = depth_of(filter) * filter.output_channels();
  const bool by_filters = weights > pixels * (filter.input_channels() + 2 * filter.output_channels());
  // Loading a weight costs about as much as using it 8 times.
  const auto part = [&](Span rows, Span columns) { convolve_part(conv, in, rows, columns); };
  split_product(pixels, filter.outputs, (pixels + 8) * weights, by_filters, std::cref(part));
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
                         float* sums) {
  const FilterShape& filter = conv.filter;
  if (filter.is_depthwise()) return add_depthwise_filter_gradient(conv, pixels, x, dy, sums);
  const int64_t channels = filter.output_channels();
  for (int64_t first = pixels.begin; first < pixels.end; first += GradientPlan::block) {
    const Span block{first, std::min(first + GradientPlan::block, pixels.end)};
    for (int64_t group = 0; group < filter.groups; ++group) {
      Product<float> product{depth_of(filter), filter.outputs, block.size()};
      product.a = patches.rows(x, group, block).transposed();
      product.b = {dy + first * channels + group * filter.outputs, channels};
      product.c = sums + group * filter.outputs;
      product.c_stride = channels;
      product.accumulate = true;
      multiply(product);
    }
  }
}

void sum_parts(const Convolution& conv, const GradientPlan& plan, const float* x, const float* dy, float* scratch) {
  const bool is_large = std::min(conv.filter.inputs, conv.filter.outputs) >= winograd_min_channels &&
                        conv.pixels() >= winograd_min_pixels;
  if (is_large && winograd_can_run(conv.window, conv.filter)) {
    return winograd_filter_gradient(conv, x, dy, plan.parts, scratch);
  }
  parallel_for(plan.parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const Span pixels{conv.pixels() * part / plan.parts, conv.pixels() * (part + 1) / plan.parts};
      std::fill_n(scratch + part * plan.size, plan.size, 0.0F);
      add_filter_gradient(conv, plan.patches, pixels, x, dy, scratch + part * plan.size);
    }
  });
}

}  // namespace

const ConvMethod& product_method() {
  static constexpr ConvMethod method{[](const FilterShape& filter) { return filter.groups * group_size(filter); },
                                     pack_filter, convolve};
  return method;
}

void convolve_pixels(const Convolution& conv, const ConvOperands& in, Span pixels) {
  convolve_part(conv, in, pixels, {0, conv.filter.outputs});
}

int64_t filter_gradient_scratch_size(const Convolution& conv) {
  const GradientPlan plan(conv);
  return plan.parts * plan.size;
}

void filter_gradient(const Convolution& conv, const float* x, const float* dy, float* dfilter, float* scratch) {
  const GradientPlan plan(conv);
  sum_parts(conv, plan, x, dy, scratch);

  const FilterShape& filter = conv.filter;
  const int64_t outputs = filter.output_channels();
  const int64_t grain = ceil_div(min_thread_reordering, filter.taps * outputs);
  parallel_for(filter.inputs, grain, [&](int64_t begin, int64_t end) {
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
