// A model's local functions, and the limits on what they expand to.
#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <vector>

namespace tenon {

inline constexpr int max_nesting = 30;  // of graphs and function calls; protobuf itself stops at 33 graphs

void check_nesting(int depth);

class Functions {
 public:
  /// Refuses recursion, and calls that would expand past the limits, without expanding any.
  explicit Functions(const onnx::ModelProto& model);

  /// The function that a node calls, or null.
  const onnx::FunctionProto* called_by(const onnx::NodeProto& node) const;

 private:
  std::map<std::string, std::map<std::string, const onnx::FunctionProto*>> by_name_;  // and then by overload
};

/// The values of the attributes that a call leaves out.
std::vector<onnx::AttributeProto> defaults_of(const onnx::FunctionProto& function);

}  // namespace tenon
