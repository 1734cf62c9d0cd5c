// Models in protobuf's text format. It has no way to keep a field that the ONNX library does not know, so these
// functions add the newer ones to the library's description of the messages.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>

namespace tenon {

onnx::ModelProto parse_protobuf_text(const std::string& chars);

/// A model with a field that could not be read back is an error.
std::string print_protobuf_text(const onnx::ModelProto& model);

}  // namespace tenon
