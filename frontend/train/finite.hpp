#pragma once

#include "tenon/training.hpp"

namespace tenon {

/// session.state(), of which every number is finite, also in the type in which the model stores it. Whatever is saved
/// passes through here, since an update can overflow although its loss and gradient were finite.
Tensors finite_state(const TrainingSession& session);

}  // namespace tenon
