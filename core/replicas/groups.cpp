#include "core/replicas/groups.hpp"

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// The metadata that PopART's Builder writes; an initializer's name follows each prefix.
constexpr std::string_view type_prefix = "__comm_group_type/";
constexpr std::string_view size_prefix = "__comm_group_size/";
constexpr const char* replicas_key = "__replicationFactor";
enum GroupType : int64_t { all_replicas, consecutive, orthogonal, ungrouped };

int64_t number_at(const ir::Model& model, const std::string& key) {
  require(model.metadata.contains(key), "the model's metadata lacks ", key);
  Setting value(model.metadata.at(key));
  value.where = "the model's metadata " + key;
  return value.as_integer();
}

int64_t type_of(const ir::Model& model, const std::string& name) {
  const std::string key = text(type_prefix, name);
  return model.metadata.contains(key) ? number_at(model, key) : int64_t{all_replicas};
}

Grouping read_grouping(const ir::Model& model, const std::string& name, int replicas) {
  const int64_t type = type_of(model, name);
  require(type > all_replicas && type <= ungrouped, type_prefix, name, " is ", type, ", but must be from 0 to 3");
  if (model.metadata.contains(replicas_key)) {
    require(number_at(model, replicas_key) == replicas, "'", name, "' differs between the groups of ",
            number_at(model, replicas_key), " replicas, but this run has ", replicas);
  }
  if (type == ungrouped) return {};
  const int64_t size = number_at(model, text(size_prefix, name));
  require(size > 0 && replicas % size == 0, "'", name, "' is shared within groups of ", size,
          " replicas, which does not divide this run's ", replicas);
  return {type == orthogonal ? static_cast<int>(replicas / size) : 1, static_cast<int>(size)};
}

const ir::Value* first_grouped(const ir::Model& model) {
  for (const ir::Value* value : model.graph->initializers) {
    if (type_of(model, value->name) != all_replicas) return value;
  }
  return nullptr;
}

}  // namespace

void refuse_groups(const ir::Model& model) {
  if (const ir::Value* value = first_grouped(model)) {
    fail("'", value->name, "' may differ between groups of replicas, so its shape is known only in a run");
  }
}

std::map<std::string, Grouping> keep_own_groups(ir::Model& model, const Replicas& replicas) {
  std::map<std::string, Grouping> groupings;
  for (ir::Value* value : model.graph->initializers) {
    if (type_of(model, value->name) == all_replicas) continue;
    const Grouping grouping = read_grouping(model, value->name, replicas.count());
    if (grouping.size == replicas.count()) continue;
    value->type = entry_of_group(value->name, value->type, grouping, replicas.rank(), replicas.count()).clone();
    groupings[value->name] = grouping;
  }
  return groupings;
}

Model with_own_groups(const Model& model, const SessionOptions& options) {
  if (first_grouped(model.ir()) == nullptr) return model;
  const auto own = std::make_shared<ir::Model>(model.ir());
  own->graph = ir::clone(*own->graph);
  keep_own_groups(*own, Replicas::join(options));
  return Model(own);
}

Tensor entry_of_group(const std::string& name, const Tensor& all, Grouping grouping, int rank, int replicas) {
  const int groups = replicas / grouping.size;
  require(all.rank() > 0 && all.shape()[0] == groups, "'", name, "' is ", all,
          ", but needs a leading axis with an entry for each of its ", groups, " groups of replicas");
  return all.view(all.dtype(), all.shape().slice(1), all.bytes() / groups * grouping.number(rank));
}

}  // namespace tenon
