// Models in protobuf's binary form.
#pragma once

#include <string_view>

#include "core/onnx/tensor_proto.hpp"

namespace tenon {

/// The raw data of the main graph's initializers is not copied into the message: `source` says where it is.
onnx::ModelProto parse_binary(std::string_view bytes, TensorSource& source);

}  // namespace tenon
