// Decision trees, in one form for all the ops that have them.
#pragma once

#include <vector>

#include "tenon/pack.hpp"

namespace tenon {

/// These two are numbered as TreeEnsemble's attributes are.
enum class Comparison { less_or_equal, less, greater_or_equal, greater, equal, not_equal, member };
enum class Aggregate { average, sum, min, max };

struct Forest {
  /// The position of a branch, or the complement (~) of a leaf's.
  using Link = int64_t;

  struct Branch {
    int64_t feature;
    Comparison comparison;
    Floats values;  ///< one, unless it tests membership
    bool missing_is_true;
    Link if_true;
    Link if_false;
  };

  struct Vote {
    int64_t target;
    double weight;
  };

  std::vector<Link> roots;
  std::vector<Branch> branches;
  std::vector<std::vector<Vote>> leaves;
  int64_t targets = 0;
  Aggregate aggregate = Aggregate::sum;
  Floats base;  ///< added to each target at the end, or empty
};

/// The kernel from features [N, F] to scores [N, targets], each float32 or float64. `read` is called once for a node,
/// and what it gives is checked.
Run prepare_forest(Prepare& p, Forest (*read)(const AttributeReader&));

}  // namespace tenon
