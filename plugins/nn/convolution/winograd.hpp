// Winograd's method, which saves up to three quarters of a convolution's multiplications. It computes outputs in tiles,
// so an input that is not finite, or is huge, spoils all the outputs of the tiles that it falls in.
#pragma once

#include <optional>

#include "plugins/nn/convolution/methods.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon {

/// The form for filters in one group with one or two equal sides, if there is one.
std::optional<WinogradForm> winograd_form(const Shape& kernel, const Ints& strides, const Ints& dilations);

/// Whether it beats the product method, for so many images of these output positions. Filters that are `packed_anew`
/// for each run need more pixels to pay for themselves.
bool winograd_pays(const FilterShape& filter, int64_t images, const Shape& positions, const Ints& dilations,
                   bool packed_anew);

/// For filters that have a form.
const ConvMethod& winograd_method();

/// Writes the filter gradient as the sum of `parts` arrays [taps, inputs, outputs].
void winograd_filter_gradient(const Convolution& conv, const float* x, const float* dy, int64_t parts, float* sums);

}  // namespace tenon
