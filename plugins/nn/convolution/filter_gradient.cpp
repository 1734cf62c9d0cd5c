// The gradient of a convolution's filters: a sum over the pixels. It is taken in parts, whose number depends only on
// the shapes, as arrays [taps, inputs, output channels].
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/convolution/windows.hpp"
#include "plugins/nn/convolution/winograd.hpp"
#include "plugins/nn/workspace.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// For so many pixels, a panel of the output's gradient and a line of each window fit the first cache.
constexpr int64_t gradient_block = 144;

struct GradientPlan {
  explicit GradientPlan(const Convolution& conv) : size(conv.filter.depth() * conv.filter.output_channels()) {
    constexpr int64_t max_parts = 16;
    constexpr int64_t max_partial_sums = 1 << 19;  // beyond this, the products are large enough to be split instead
    constexpr int64_t min_part_pixels = 512;       // beside which adding the part to the others is cheap
    const int64_t by_work = std::min(conv.pixels() / min_part_pixels, conv.pixels() * size / min_thread_work);
    const int64_t wanted = std::min({by_work, max_parts, max_partial_sums / std::max<int64_t>(size, 1)});
    while (2 * parts <= wanted) parts *= 2;
  }

  int64_t size;
  int64_t parts = 1;
};

/// Adds what a block of pixels gives to some rows of the sums.
void add_block_gradient(const Convolution& conv, Span pixels, Span rows, const float* x, const float* dy, float* sums) {
  const FilterShape& filter = conv.filter;
  const int64_t channels = filter.output_channels();
  const WindowLister lister(conv);
  const float* const* sources = conv.bf16 ? nullptr : lister.list(x, pixels);
  float* packed = thread_workspace<float, GradientPlan>(packed_size(pixels.size(), filter.outputs));
  for (int64_t group = 0; group < filter.groups; ++group) {
    const Matrix<float> given{dy + pixels.begin * channels + group * filter.outputs, channels};
    float* own = sums + group * filter.outputs;
    pack_matrix(given, pixels.size(), filter.outputs, packed, conv.bf16);
    if (conv.bf16) {
      multiply_serial({.m = rows.size(),
                       .n = filter.outputs,
                       .k = pixels.size(),
                       .a = copy_windows(conv, x, group, pixels).transposed().from(rows.begin, 0),
                       .b = Matrix<float>::from_packed(packed),
                       .c = own + rows.begin * channels,
                       .c_stride = channels,
                       .accumulate = true,
                       .bf16 = true});
      continue;
    }
    for (int64_t row = rows.begin, last = 0; row < rows.end; row = last) {
      const int64_t segment = row / lister.depth;
      last = std::min((segment + 1) * lister.depth, rows.end);
      add_indirect_outer_products({.rows = last - row,
                                   .columns = filter.outputs,
                                   .terms = pixels.size(),
                                   .sources = sources + segment * pixels.size(),
                                   .offset = group * filter.inputs + row % lister.depth,
                                   .packed = packed,
                                   .sums = own + row * channels,
                                   .stride = channels});
    }
  }
}

void sum_parts(const Convolution& conv, const GradientPlan& plan, const float* x, const float* dy, float* scratch) {
  const FilterShape& filter = conv.filter;
  // Threads that have no part of their own share out its rows, which changes no sum.
  const int64_t threads = std::clamp<int64_t>(conv.pixels() * plan.size / min_thread_work, 1, thread_count());
  const int64_t slices = filter.is_depthwise() ? 1 : ceil_div(threads, plan.parts);
  parallel_for(plan.parts * slices, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / slices;
      const Span pixels{conv.pixels() * part / plan.parts, conv.pixels() * (part + 1) / plan.parts};
      const Span rows{filter.depth() * (task % slices) / slices, filter.depth() * (task % slices + 1) / slices};
      float* sums = scratch + part * plan.size;
      std::fill_n(sums + rows.begin * filter.output_channels(), rows.size() * filter.output_channels(), 0.0F);
      for (int64_t first = pixels.begin, last = 0; first < pixels.end; first = last) {
        last = block_end({first, pixels.end}, gradient_block);
        if (filter.is_depthwise()) {
          add_depthwise_filter_gradient(conv, {first, last}, x, dy, sums);
        } else {
          add_block_gradient(conv, {first, last}, rows, x, dy, sums);
        }
      }
    }
  });
}

/// Adds up the parts, and puts the result in ONNX's order.
void join_parts(const FilterShape& filter, const GradientPlan& plan, float* scratch, float* dfilter) {
  const int64_t outputs = filter.output_channels();
  const int64_t grain = ceil_div(min_thread_reordering, filter.taps * outputs);
  parallel_for(filter.inputs, grain, [&](int64_t begin, int64_t end) {
    for (int64_t input = begin; input < end; ++input) {
      for (int64_t tap = 0; tap < filter.taps; ++tap) {
        float* row = scratch + (tap * filter.inputs + input) * outputs;
        for (int64_t part = 1; part < plan.parts; ++part) {
          std::transform(row, row + outputs, row + part * plan.size, row, std::plus());
        }
      }
      const float* rows = scratch + input * outputs;
      for (int64_t i = 0; i < outputs; ++i) {
        float* taps = dfilter + (i * filter.inputs + input) * filter.taps;
        for (int64_t tap = 0; tap < filter.taps; ++tap) taps[tap] = rows[tap * filter.inputs * outputs + i];
      }
    }
  });
}

}  // namespace

int64_t filter_gradient_scratch_size(const Convolution& conv) {
  const GradientPlan plan(conv);
  return plan.parts * plan.size;
}

void filter_gradient(const Convolution& conv, const float* x, const float* dy, float* dfilter, float* scratch) {
  const GradientPlan plan(conv);
  if (conv.filter.form.axes > 0) {
    winograd_filter_gradient(conv, x, dy, plan.parts, scratch);
  } else {
    sum_parts(conv, plan, x, dy, scratch);
  }
  join_parts(conv.filter, plan, scratch, dfilter);
}

}  // namespace tenon
