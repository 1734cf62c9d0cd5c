// What a pack declares of an op. The flags and traits are those of tenon/abi.h.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/sdk/dtype.hpp"

namespace tenon {

/// "domain.type", or the type alone in ONNX's own domain.
std::string qualified(std::string_view domain, std::string_view op_type);

/// An input or an output.
struct Parameter {
  bool has(uint32_t flag) const { return (flags & flag) != 0; }

  std::string name;
  std::string type_variable;  ///< or empty
  TypeSet types;              ///< those allowed, with or without a variable
  uint32_t flags = 0;
  int replaced_by = -1;
};

/// One version of an op, which holds from the opset `since` up to the next version's.
struct Schema {
  std::string name() const { return qualified(domain, op_type); }
  bool has(uint32_t trait) const { return (traits & trait) != 0; }
  /// The parameter that operand i binds to; the last repeats if it is variadic.
  const Parameter& input(size_t i) const { return inputs[std::min(i, inputs.size() - 1)]; }
  const Parameter& output(size_t i) const { return outputs[std::min(i, outputs.size() - 1)]; }

  std::string domain;
  std::string op_type;
  int since = 0;
  std::string pack_name;
  std::string doc;
  std::vector<std::string> examples;
  uint32_t traits = 0;
  std::vector<std::string> roles;
  std::vector<std::pair<std::string, TypeSet>> type_variables;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
};

}  // namespace tenon
