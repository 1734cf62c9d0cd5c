// Convolution as matrix products, on blocks of pixels that stay in cache.
#include "plugins/common/caches.hpp"
#include "plugins/nn/convolution/tiles.hpp"
#include "plugins/nn/convolution/windows.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

int64_t group_size(const FilterShape& filter) { return packed_size(filter.depth(), filter.outputs); }
int64_t all_groups_size(const FilterShape& filter) { return filter.groups * group_size(filter); }

/// Each group becomes a packed matrix with a row per tap and input channel.
void pack_filter(const FilterShape& filter, const float* from, float* packed) {
  const int64_t width = packed_panel_width();
  const int64_t depth = filter.depth();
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

/// The same in bfloat16.
void round_filter(const FilterShape& filter, const float* from, float* packed) {
  const int64_t width = packed_panel_width();
  const int64_t panel_size = filter.depth() * width;
  pack_filter(filter, from, packed);
  parallel_for(all_groups_size(filter) / std::max<int64_t>(panel_size, 1), 1, [&](int64_t begin, int64_t end) {
    std::vector<float> whole;
    for (float* panel = packed + begin * panel_size; panel < packed + end * panel_size; panel += panel_size) {
      whole.assign(panel, panel + panel_size);
      pack_matrix({whole.data(), width}, filter.depth(), width, panel, true);
    }
  });
}

/// The general product rounds its operands as it copies them, which the indirect one never does.
void multiply_rounded(const Convolution& conv, const Matrix<float>& windows, const IndirectProduct& p) {
  multiply_serial({.m = p.rows,
                   .n = p.columns,
                   .k = conv.filter.depth(),
                   .a = windows,
                   .b = Matrix<float>::from_packed(p.filter),
                   .c = p.y,
                   .c_stride = p.stride,
                   .bias = p.bias,
                   .residual = p.residual,
                   .bf16 = true});
  if (!p.activation.is_identity()) activate(p.activation, p.y, p.rows, p.columns, p.stride);
}

/// Computes some outputs of each group at some pixels. Here y and the residual start at the pixel `first_output`.
void convolve_part(const Convolution& conv, const ConvOperands& in, Span pixels, Span outputs, int64_t first_output) {
  const WindowLister lister(conv);
  const FilterShape& filter = conv.filter;
  // Filters that do not stay in the second cache need more pixels to pay for their loads.
  const int64_t block = (group_size(filter) <= caches().second / 4 ? 8 : 32) * conv_tile_rows;
  IndirectProduct product{0, outputs.size(), lister.segments, lister.depth};
  product.stride = filter.output_channels();
  product.activation = conv.activation;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += product.rows) {
    const Span rows{pixel, block_end({pixel, pixels.end}, block)};
    product.rows = rows.size();
    if (!conv.bf16) product.sources = lister.list(in.x, rows);
    for (int64_t group = 0; group < filter.groups; ++group) {
      const int64_t channel = group * filter.outputs + outputs.begin;
      const int64_t corner = (pixel - first_output) * product.stride + channel;
      product.offset = group * filter.inputs;
      product.filter = in.packed_filter + group * group_size(filter) + outputs.begin * filter.depth();
      product.y = in.y + corner;
      if (in.bias != nullptr) product.bias = in.bias + channel;
      if (in.residual != nullptr) product.residual = in.residual + corner;
      if (conv.bf16) {
        multiply_rounded(conv, copy_windows(conv, in.x, group, rows), product);
      } else {
        multiply_indirect(product);
      }
    }
  }
}

void convolve(const Convolution& conv, const ConvOperands& in) {
  const FilterShape& filter = conv.filter;
  const int64_t pixels = conv.pixels();
  const int64_t weights = filter.depth() * filter.output_channels();
  const bool by_filters = weights > pixels * (filter.input_channels() + 2 * filter.output_channels());
  // Loading a weight costs about as much as using it 8 times.
  const auto part = [&](Span rows, Span columns) { convolve_part(conv, in, rows, columns, 0); };
  split_product(pixels, filter.outputs, (pixels + 8) * weights, by_filters, std::cref(part));
}

}  // namespace

const ConvMethod& product_method(bool bf16) {
  static constexpr ConvMethod whole{all_groups_size, pack_filter, convolve};
  static constexpr ConvMethod rounded{all_groups_size, round_filter, convolve};
  return bf16 ? rounded : whole;
}

void convolve_pixels(const Convolution& conv, const ConvOperands& in, Span pixels) {
  convolve_part(conv, in, pixels, {0, conv.filter.outputs}, pixels.begin);
}

}  // namespace tenon
