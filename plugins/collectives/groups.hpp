// The attributes that put the replicas into groups.
#pragma once

#include "plugins/collectives/world.hpp"
#include "tenon/pack.hpp"

namespace tenon {

inline constexpr const char* grouping_attribute = "__collectiveReplicaGrouping";  ///< [replicas, stride, size]
inline constexpr const char* comm_group_attribute = "__collectiveCommGroup";      ///< [type, size]

enum CommGroupType { all_replicas, consecutive, orthogonal, ungrouped };

/// Starts the schema of an op that works within groups.
inline Op group_op(const Pack& pack, const char* domain, const char* op_type) {
  return pack.op(domain, op_type, 1)
      .traits(trait::collective)
      .optional<Ints>(grouping_attribute)
      .optional<Ints>(comm_group_attribute);
}

/// Checks the attributes, and gives the groups' size if they do. Shapes never assume the number of this run's
/// replicas, since a graph that is saved may run on any number.
inline Dim stated_size(const AttributeReader& node) {
  if (node.has_attribute(grouping_attribute)) {
    require(!node.has_attribute(comm_group_attribute), "it has both ", grouping_attribute, " and ",
            comm_group_attribute, ", but may have only one");
    const auto given = node.attribute<Ints>(grouping_attribute);
    require(given.size() == 3 && *std::min_element(given.begin(), given.end()) > 0 && given[0] % given[1] == 0 &&
                given[0] / given[1] % given[2] == 0,
            grouping_attribute, " is ", given,
            ", but must be [replicas, stride, size], all positive, with replicas a multiple of stride * size");
    return given[2];
  }
  const auto given = node.attribute_or<Ints>(comm_group_attribute, {all_replicas, 0});
  require(given.size() == 2 && given[0] >= all_replicas && given[0] <= ungrouped, comm_group_attribute, " is ", given,
          ", but must be [type, size], with a type from 0 to 3");
  if (given[0] == all_replicas) return {};
  if (given[0] == ungrouped) return 1;
  require(given[1] > 0, comm_group_attribute, " is ", given, ", but its size must be positive");
  return given[1];
}

inline Group group_of(const AttributeReader& node) {
  const Dim stated = stated_size(node);
  if (!stated.known()) return Group::all();
  const int replicas = place().replicas;
  if (node.has_attribute(grouping_attribute)) {
    const auto given = node.attribute<Ints>(grouping_attribute);
    require(given[0] == replicas, grouping_attribute, " is for ", given[0], " replicas, but this run has ", replicas);
    return {static_cast<int>(given[1]), static_cast<int>(given[2])};
  }
  require(replicas % stated.raw() == 0, comm_group_attribute, " has groups of ", stated,
          ", which does not divide this run's number of replicas, ", replicas);
  const auto size = static_cast<int>(stated.raw());
  return {node.attribute<Ints>(comm_group_attribute)[0] == orthogonal ? replicas / size : 1, size};
}

}  // namespace tenon
