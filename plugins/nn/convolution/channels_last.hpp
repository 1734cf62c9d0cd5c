// What ONNX's convolutions and the rewrites need of ai.tenon.ChannelsLastConv.
#pragma once

#include "plugins/common/images.hpp"
#include "plugins/nn/convolution/methods.hpp"

namespace tenon {

/// Of the node's input 1, or of what was packed into it.
Dims filter_dims(const Signature& s);
void check_groups(const AttributeReader& node, const Dims& filter);
/// With the form that the node's attribute `winograd` asks for.
FilterShape filter_shape(const AttributeReader& node, const Dims& filter);

/// Whether the session allows Winograd's method, and it is the fastest for a node's filters, of a known shape. `output`
/// is that of the convolution.
bool suits_winograd(const Rule& conv, const Dims& output);

/// The adjoint of the node's convolution, into channels-last images of that size. `window` has its window attributes.
Value transposed_conv(const Node& node, Value x, Value filter, Value size, const Attributes& window);
/// The same as the sum of the windows that each pixel gives, for any type and device.
Value fold_products(const Node& node, Value x, Value filter, Value size, const Attributes& window);

/// An activation as an attribute, and back.
Floats to_numbers(const ConvActivation& activation);
ConvActivation read_activation(const AttributeReader& node, const char* name);

/// What a convolution does to its sums, in this order.
struct ConvEpilogue {
  Value bias;
  Value residual;
  ConvActivation activation;
};

/// The fastest form of a float32 ChannelsLastConv, with another filter of the same known shape and with an epilogue.
Value packed_conv(const Rule& conv, Value filter, const ConvEpilogue& epilogue);

}  // namespace tenon
