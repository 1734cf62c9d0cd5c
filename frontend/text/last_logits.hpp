#pragma once

#include "tenon/model.hpp"

namespace tenon::language {

/// A decoder whose last product, the largest by far, is computed for the last token only. If the nodes that lead from
/// it to `logits` are not known to keep the tokens apart, it is the same model.
Model with_last_logits(const Model& decoder);

}  // namespace tenon::language
