// An op, as packs describe it and lowered nodes refer to it.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/attribute.hpp"
#include "tenon/schema.hpp"

struct TenonOp {};

namespace tenon {

struct LoadedPack;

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
struct OpEntry : TenonOp, Schema {
  const AttributeSchema* attribute(std::string_view name) const;
  bool has_kernel(std::string_view device, DType dtype) const;
  /// Such as a tape, whose layout is that of the device that made it.
  bool has_opaque_output() const;

  const LoadedPack* pack = nullptr;  ///< that defines it
  bool defined = false;              ///< false while it only extends another pack's schema
  std::vector<AttributeSchema> attributes;
  Callback<TenonCallback> shape_rule;
  std::array<Callback<TenonRule>, 3> rules;  ///< by TENON_RULE_*
  std::vector<KernelEntry> kernels;
  bool is_overridden = false;  ///< has a CPU kernel from a pack that does not define it
};

}  // namespace tenon
