// Which replica holds which part of a training session's tensors.
#pragma once

#include <set>

#include "core/replicas/groups.hpp"

namespace tenon {

/// The replicas form a grid of stages by lanes, with a stage's ranks next to each other. A lane takes its share of each
/// batch through all stages. Outside the session, tensors are whole: as one process would have them, except that an
/// initializer which differs between groups, and its optimizer state, have a leading axis over the groups.
struct Layout {
  /// What a map of tensors holds: initializers, or the optimizer's state by "<weight>/<name>".
  enum class Kind { initializers, optimizer };

  int lanes() const { return replicas.count() / stages; }
  int lane() const { return replicas.rank() % lanes(); }
  int stage() const { return replicas.rank() / lanes(); }

  /// Whether the replicas hold different initializers.
  bool is_split() const { return stages > 1 || !groupings.empty(); }
  bool holds(const std::string& initializer, int rank) const;
  /// The replicas that hold an initializer alike.
  Grouping grouping(const std::string& initializer) const;
  bool is_sharded(const std::string& weight) const { return shards_optimizer && grouping(weight).size > 1; }

  /// A rank's part of whole tensors.
  Tensors cut(const Tensors& whole, Kind kind, int rank) const;

  /// Every replica calls each of these. The first gives each its part of replica 0's tensors.
  Tensors distribute(const Tensors& whole, Kind kind) const;
  /// The inverse: replica 0 gets the whole tensors, and the others none.
  Tensors collect(const Tensors& own, Kind kind) const;
  /// Whole initializers, for every replica.
  Tensors collect_everywhere(const Tensors& own) const;
  /// Overwrites initializers with those of the first replica in their groups.
  void align(const Tensors& own) const;

  Replicas replicas;
  int stages = 1;
  bool shards_optimizer = false;
  std::map<std::string, Shape> shapes;           ///< of each initializer, as a replica holds it
  std::map<std::string, Grouping> groupings;     ///< of those that differ between groups
  std::map<std::string, std::set<int>> holders;  ///< the stages of those that only some stages hold
};

}  // namespace tenon
