#include "plugins/nn/convolution/winograd_tiling.hpp"

#include "plugins/common/product.hpp"

namespace tenon {
namespace {

/// With fewer inputs or outputs, the products are too short to keep the multipliers busy.
constexpr int64_t least_winograd_channels = 16;

int64_t tiles_along(int64_t positions, int64_t dilation, int64_t side) {
  return ceil_div(positions, dilation * side) * dilation;
}

}  // namespace

std::optional<WinogradForm> winograd_form(const Shape& kernel, const Ints& strides, const Ints& dilations) {
  const int axes = kernel.size();
  if (axes < 1 || axes > 2 || std::ssize(strides) != axes || std::ssize(dilations) != axes) return std::nullopt;
  if (kernel[0] != kernel[-1] || strides.front() != strides.back()) return std::nullopt;
  const int64_t stride = strides[0];
  if (stride != 1 && (stride != 2 || dilations != Ints(axes, 1))) return std::nullopt;
  const int64_t taps = ceil_div(kernel[0], stride);
  if (taps < 3 || taps > 5) return std::nullopt;
  return WinogradForm{.axes = axes, .size = kernel[0], .stride = stride};
}

bool winograd_pays(const FilterShape& filter, int64_t images, const Shape& positions, const Ints& dilations,
                   bool packed_anew) {
  // Costs, in the time of one multiplication.
  const double weight_cost = packed_anew ? 56 : 24;
  const double transform_cost = filter.form.axes == 1 ? 10 : 14;  // of a channel at a point
  constexpr double margin = 0.9;                                  // since it also takes memory, and rounds more

  if (filter.groups != 1 || std::min(filter.inputs, filter.outputs) < least_winograd_channels) return false;
  auto tiles = static_cast<double>(images);
  auto pixels = static_cast<double>(images);
  for (int axis = 0; axis < positions.size(); ++axis) {
    tiles *= static_cast<double>(tiles_along(positions[axis], dilations[axis], filter.form.side()));
    pixels *= static_cast<double>(positions[axis]);
  }
  const WinogradProduct product(filter);
  const double at_point = (tiles + weight_cost) * static_cast<double>(product.depth * product.columns) +
                          tiles * transform_cost * static_cast<double>(product.depth + product.columns);
  const double plain = (pixels + weight_cost) * static_cast<double>(filter.taps * filter.inputs * filter.outputs);
  return at_point * static_cast<double>(product.points) < margin * plain;
}

WinogradProduct::WinogradProduct(const FilterShape& filter) {
  const WinogradForm& form = filter.form;
  points = form.axes == 1 ? 6 : 36;
  phases = form.axes == 1 ? form.stride : form.stride * form.stride;
  read_channels = form.adjoint ? filter.outputs : filter.inputs;
  written_channels = form.adjoint ? filter.inputs : filter.outputs;
  depth = read_channels * (form.adjoint ? 1 : phases);
  columns = written_channels * (form.adjoint ? phases : 1);
  matrix_size = packed_size(depth, columns);
}

Ints phase_taps(const WinogradForm& form, int64_t phase) {
  const auto tap = [&](int64_t index, int64_t remainder) {
    return (form.adjoint ? form.taps() - 1 - index : index) * form.stride + remainder;
  };
  Ints taps;
  for (int64_t i = 0; i < (form.axes == 1 ? 1 : form.taps()); ++i) {
    const int64_t row = form.axes == 1 ? 0 : tap(i, phase / form.stride);
    for (int64_t j = 0; j < form.taps(); ++j) {
      const int64_t column = tap(j, phase % form.stride);
      taps.push_back(row < form.size && column < form.size ? row * form.size + column : -1);
    }
  }
  return taps;
}

Tiling::Tiling(const Convolution& conv) : side(conv.filter.form.side()) {
  const WinogradForm& form = conv.filter.form;
  for (int i = 2 - form.axes; i < 2; ++i) {
    const WindowAxis& axis = conv.window.axes()[i - (2 - form.axes)];
    int64_t positions = axis.output;
    read[i] = {axis.input, -axis.pad_before, axis.stride, axis.stride * axis.dilation};
    written[i] = {axis.output, 0, 1, axis.dilation};
    if (form.adjoint) {
      // Position u gives the pixels from u * stride - pad_before on, and the first ones would give only padding.
      const int64_t skipped = axis.pad_before / axis.stride;
      written[i] = read[i];
      written[i].origin += skipped * axis.stride;
      read[i] = {axis.output, skipped - (form.taps() - 1) * axis.dilation, 1, axis.dilation};
      positions = ceil_div(axis.input - written[i].origin, axis.stride);
    }
    dilations[i] = axis.dilation;
    tiles[i] = tiles_along(positions, axis.dilation, side);
  }
  count = conv.window.images() * tiles[0] * tiles[1];
}

Tiling::Corner Tiling::corner(int64_t tile) const {
  const auto start = [&](int axis, int64_t index) {
    const int64_t dilation = dilations[axis];
    return dilation == 1 ? index * side : index / dilation * dilation * side + index % dilation;
  };
  const int64_t row = tile / tiles[1];
  return {row / tiles[0], start(0, row % tiles[0]), start(1, tile % tiles[1])};
}

}  // namespace tenon
