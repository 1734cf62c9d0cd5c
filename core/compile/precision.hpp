// Running a node on a wider type than its own.
//
// A float16 or bfloat16 node runs in float32, and its result is rounded only for those who need the narrow type. That
// rounding is *implicit*: a later node that widens or casts the value reads the float32 one instead. So a norm that is
// spelt out does not overflow half way, while the model's own Cast still rounds.
#pragma once

#include <optional>

#include "core/compile/emitter.hpp"

namespace tenon {

bool is_implicit_rounding(const ir::Node& node);

/// Whether the node has a kernel for a wider type, which serves between casts.
bool has_wider_kernel(const ir::Node& node);

/// The type on which an inferred node should run, if that is not its own.
std::optional<DType> wider_type(const ir::Node& node, bool has_kernel, const Context& context);

/// Emits the node on that type, between casts.
Values widen(Emitter& emitter, const ir::Node& node, DType wide);

/// Has a cast read what its input was before an implicit rounding. A cast to the type that a value already has does
/// nothing, as in ONNX Runtime.
void skip_implicit_rounding(ir::Node& node, const Registry& registry);

}  // namespace tenon
