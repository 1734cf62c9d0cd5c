// Groups of replicas, and the initializers that differ between them.
#pragma once

#include <map>
#include <string>

#include "core/graph/graph.hpp"
#include "tenon/replicas.hpp"

namespace tenon {

/// Puts the replicas into groups of `size` ranks that are `stride` apart.
struct Grouping {
  /// A rank's place in its group.
  int index(int rank) const { return rank / stride % size; }
  /// Its group's place among the groups.
  int number(int rank) const { return rank / (stride * size) * stride + rank % stride; }
  /// What tells a collective op of these groups.
  ir::Attribute attribute(int replicas) const {
    return {"__collectiveReplicaGrouping", TENON_ATTRIBUTE_INTS, {replicas, stride, size}};
  }
  auto operator<=>(const Grouping&) const = default;

  int stride = 1;
  int size = 1;
};

/// The model's metadata may let an initializer differ between groups, as PopART's VariableSettings do. It then has a
/// leading axis with an entry for each group, unless there is only one. Cuts each down to this replica's entry, and
/// returns their groupings.
std::map<std::string, Grouping> keep_own_groups(ir::Model& model, const Replicas& replicas);

/// The same for a model that may be shared, among the replicas that mpirun started. Others are returned as they are.
Model with_own_groups(const Model& model, const SessionOptions& options);

/// For whatever writes a model that must serve any number of replicas.
void refuse_groups(const ir::Model& model);

/// The entry of a rank's group, which shares the data.
Tensor entry_of_group(const std::string& name, const Tensor& all, Grouping grouping, int rank, int replicas);

}  // namespace tenon
