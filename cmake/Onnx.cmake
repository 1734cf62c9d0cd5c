# The target ONNX::onnx, which older releases of ONNX call `onnx`.
find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED)
if(NOT TARGET ONNX::onnx)
  add_library(ONNX::onnx ALIAS onnx)
endif()
