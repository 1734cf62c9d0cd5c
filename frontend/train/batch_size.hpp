// Finds a batch size that is baked into a model before training starts, and not at the end of its first epoch.
#pragma once

#include "frontend/data/batches.hpp"

namespace tenon {

/// Refuses, with the remedy, a model that cannot take each size among `batches`. With `may_drop`, a last batch that it
/// cannot take is dropped instead, with a warning.
void check_batch_sizes(TrainingSession& session, Batches& batches, bool may_drop);

}  // namespace tenon
