// An op, as packs describe it and lowered nodes refer to it.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/attribute.hpp"

struct TenonOp {};

namespace tenon {

struct LoadedPack;

struct Parameter {
  bool has(uint32_t flag) const { return (flags & flag) != 0; }

  std::string name;
  std::string type_variable;  ///< or empty
  TypeSet types;              ///< those allowed, with or without a variable
  uint32_t flags = 0;
  int replaced_by = -1;
};

struct AttributeSchema {
  bool is_hint() const { return (flags & TENON_PARAM_HINT) != 0; }

  ir::Attribute value;  ///< the name, the type and perhaps the default
  bool has_default = false;
  uint32_t flags = 0;
  std::vector<std::string> choices;
};

template <class Function>
struct Callback {
  explicit operator bool() const { return function != nullptr; }

  Function function = nullptr;
  void* user = nullptr;
  const LoadedPack* pack = nullptr;
};

struct KernelEntry {
  bool serves(std::string_view on, DType dtype) const {
    return device == on && (types.contains(dtype) || dtype == DType::undefined);
  }

  std::string device;
  TypeSet types;
  const LoadedPack* pack = nullptr;
  void* user = nullptr;
  TenonCallback run = nullptr;  ///< or else:
  decltype(TenonKernel::prepare) prepare = nullptr;
  uint64_t host_inputs = 0;
  decltype(TenonKernel::accepts) accepts = nullptr;
};

/// One version of an op. In a registry it holds what all packs gave it; in a pack, what that one gave.
struct OpEntry : TenonOp {
  bool has(uint32_t trait) const { return (traits & trait) != 0; }
  /// The parameter that operand i binds to; the last repeats if it is variadic.
  const Parameter& input(size_t i) const { return inputs[std::min(i, inputs.size() - 1)]; }
  const Parameter& output(size_t i) const { return outputs[std::min(i, outputs.size() - 1)]; }
  const AttributeSchema* attribute(std::string_view name) const;
  bool has_kernel(std::string_view device, DType dtype) const;
  /// Such as a tape, whose layout is that of the device that made it.
  bool has_opaque_output() const;

  std::string domain;
  std::string op_type;
  int since = 0;
  const LoadedPack* pack = nullptr;  ///< that defines it
  bool defined = false;              ///< false while it only extends another pack's schema
  std::string pack_name;
  std::string doc;
  std::vector<std::string> examples;
  uint32_t traits = 0;
  std::vector<std::string> roles;
  std::vector<std::pair<std::string, TypeSet>> type_variables;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  std::vector<AttributeSchema> attributes;

  Callback<TenonCallback> shape_rule;
  std::array<Callback<TenonRule>, 3> rules;  ///< by TENON_RULE_*
  std::vector<KernelEntry> kernels;
  bool is_overridden = false;  ///< has a CPU kernel from a pack that does not define it
};

/// "domain.type", or the type alone in ONNX's own domain.
std::string qualified(std::string_view domain, std::string_view op_type);

}  // namespace tenon
