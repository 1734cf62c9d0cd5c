// What replicas must have in common before they train together.
#pragma once

#include "core/graph/graph.hpp"
#include "tenon/training.hpp"

namespace tenon {

/// Joins the replicas that `training` asks for, and refuses them unless they have the same model and settings.
Replicas join_for_training(const ir::Model& model, const SessionOptions& options, const TrainingOptions& training);

}  // namespace tenon
