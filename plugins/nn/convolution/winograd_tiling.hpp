// How Winograd's method cuts a convolution into tiles.
//
// With a stride, the pixels and the taps fall into phases by their remainders. Each phase is a convolution with a
// stride of 1 and fewer taps, and counts as further channels: of the input, or in the adjoint of the output. With a
// dilation, tiles of every so many pixels interleave.
#pragma once

#include "plugins/nn/convolution/winograd.hpp"

namespace tenon {

/// The matrix product at each point of the transformed tiles.
struct WinogradProduct {
  explicit WinogradProduct(const FilterShape& filter);

  int64_t points, phases;
  int64_t read_channels, written_channels;  // of the images
  int64_t depth, columns;                   // the same, with phases
  int64_t matrix_size;                      // of the packed filters at one point
};

/// For each tap of a phase, row by row, which of the filter's it is; -1 where the phase has fewer.
Ints phase_taps(const WinogradForm& form, int64_t phase);

/// Where the tiles lie along one axis of an image that is read or written.
struct TileTrack {
  int64_t size = 1;
  int64_t origin = 0;
  int64_t scale = 1;  // pixels for each position of the convolution
  int64_t step = 1;   // between a tile's pixels
};

struct Tiling {
  explicit Tiling(const Convolution& conv);

  /// Where a tile starts, in positions of the convolution.
  struct Corner {
    int64_t image, row, column;
  };
  Corner corner(int64_t tile) const;

  /// Numbers the pixels of a tile's phase across the batch, `Side` along each axis; -1 outside the image.
  template <int Axes, int Side>
  void locate(const TileTrack (&tracks)[2], Corner at, int64_t phase, int64_t* pixels) const {
    const auto& [rows, columns] = tracks;
    int64_t row = rows.origin + at.row * rows.scale + phase / columns.scale;
    const int64_t left = columns.origin + at.column * columns.scale + phase % columns.scale;
    for (int i = 0; i < (Axes == 1 ? 1 : Side); ++i, row += rows.step) {
      const int64_t width = row >= 0 && row < rows.size ? columns.size : 0;
      const int64_t start = (at.image * rows.size + row) * columns.size;
      for (int64_t j = 0, column = left; j < Side; ++j, column += columns.step) {
        *pixels++ = column >= 0 && column < width ? start + column : -1;
      }
    }
  }

  TileTrack read[2], written[2];
  int64_t side;
  int64_t dilations[2] = {1, 1};
  int64_t tiles[2] = {1, 1};
  int64_t count;
};

}  // namespace tenon
