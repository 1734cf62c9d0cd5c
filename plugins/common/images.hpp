// What the ops on images share: window attributes, and the channels-last layout in which their kernels work.
#pragma once

#include "plugins/common/window.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// Declares kernel_shape, strides, dilations, pads and auto_pad.
Op with_window(Op op);

/// The sizes of the spatial axes of a channels-last tensor.
Dims spatial_dims(TypeView x);

/// Checks the node's window attributes, and gives the sizes of the spatial axes of its output.
Dims window_positions(const AttributeReader& node, const Dims& image, const Dims& kernel);

/// The node's window over `images` of that size. With `positions`, those are its output's sizes, and automatic
/// padding is as in a transposed convolution.
Window make_window(const AttributeReader& node, int64_t images, const Dims& image, const Dims& kernel,
                   const Dims& positions = {});

/// For kernels that scatter into windows, which overlap: calls f(image, channels) in parallel on parts that do not.
void for_slabs(const Window& window, int64_t channels, const std::function<void(int64_t, Span)>& f);

/// The permutations from [N, C, ...] to [N, ..., C] and back.
Ints channels_last_order(int rank);
Ints channels_first_order(int rank);
Value to_channels_last(Value x, int rank);
Value to_channels_first(Value x, int rank);

/// Gives a vector the shape that broadcasts it along axis 1 of x.
Value per_channel(Value vector, Value x);
/// Gives a scalar or a vector the shape that broadcasts it along the first of `rank` axes.
Value along_first_axis(Value parameter, int rank);

/// Reshapes an axis into `parts` and what is left of it.
Value split_axis(Value x, int64_t axis, int64_t parts);
/// Reshapes axes [first, last) into one.
Value merge_axes(Value x, int64_t first, int64_t last = max_rank);

/// The p-norm, where `sum` adds up the powers. Its gradient at 0 is 0.
Value lp_norm(Value x, double p, const std::function<Value(Value)>& sum);

}  // namespace tenon
