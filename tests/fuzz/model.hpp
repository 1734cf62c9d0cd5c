// A model for the fuzzer carries its own inputs, as initializers with this mark.
#pragma once

#include <onnx/onnx_pb.h>

namespace tenon::fuzz {

inline bool is_fed(const onnx::TensorProto& tensor) { return tensor.doc_string() == "fed"; }

}  // namespace tenon::fuzz
