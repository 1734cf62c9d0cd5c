// Reverse-mode differentiation.
#pragma once

#include "core/compile/emitter.hpp"

namespace tenon {

/// Emits the gradients of `xs`, inputs or captures of the emitter's graph, given those of `ys`. A null entry of
/// `y_gradients` is zero, and so is a null result. A value that `xs` lists twice gets its gradient the first time.
Values differentiate(Emitter& emitter, Values ys, const Values& y_gradients, Values xs);

ir::Value* zeros_like(Emitter& emitter, ir::Value* value);

}  // namespace tenon
