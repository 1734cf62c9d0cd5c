// One pass over the validation data.
#pragma once

#include <map>
#include <string>

#include "frontend/train/feed.hpp"
#include "tenon/trainer.hpp"

namespace tenon {

constexpr std::string_view validation_prefix = "val_";

/// The loss and the metrics, with that prefix before their names.
using ValidationResults = std::map<std::string, double>;

ValidationResults evaluate_feed(TrainingSession& session, Feed& feed);

}  // namespace tenon
