#pragma once

#include <string>
#include <utility>
#include <vector>

#include "frontend/data/json.hpp"

namespace tenon {

/// What is logged of a step, or of a validation.
struct Record {
  /// For metrics.jsonl.
  std::string line() const {
    Json::Members members = {{"step", step}};
    if (epoch > 0) members.emplace_back("epoch", epoch);
    members.insert(members.end(), values.begin(), values.end());
    return to_text(Json::object(members));
  }

  int64_t step = 0;
  int64_t epoch = 0;  ///< from 1; only of a validation
  std::vector<std::pair<std::string, double>> values;
};

}  // namespace tenon
