#include "core/packs/registry.hpp"

#include <cstring>
#include <mutex>
#include <set>

#include "core/packs/loader.hpp"
#include "core/tensor/device.hpp"
#include "tenon/communicator.h"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

/// The replicas on a host take its devices in turn.
int default_index(const Registry& registry, const std::string& device) {
  const auto* communicator = static_cast<const TenonCommunicator*>(registry.service(TENON_COMMUNICATOR));
  const auto* counter = static_cast<const TenonDeviceCounter*>(registry.service(TENON_DEVICE_COUNTER + device));
  if (communicator == nullptr || counter == nullptr || !TENON_HAS(TenonCommunicator, communicator, local_rank))
    return 0;
  const int rank = communicator->local_rank != nullptr ? communicator->local_rank() : 0;
  return rank > 0 ? rank % std::max(counter->count(), 1) : 0;
}

}  // namespace

std::shared_ptr<const Registry> Registry::discover(const std::vector<std::filesystem::path>& first,
                                                   const Setting& choices) {
  using Key = std::pair<std::vector<const LoadedPack*>, PackChoices>;
  static std::mutex mutex;
  static std::map<Key, std::shared_ptr<const Registry>> made;
  const std::vector<const LoadedPack*> packs = load_packs(first);
  const Key key = {packs, PackChoices::read(choices, packs)};
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Registry>& registry = made[key];
  if (!registry) registry = std::make_shared<Registry>(packs, key.second);
  return registry;
}

Registry::Registry(std::vector<const LoadedPack*> packs, const PackChoices& choices) : packs_(std::move(packs)) {
  pick_packs(choices);
  while (drop_unsupported_pack()) continue;
  std::vector<const OpEntry*> offers;
  for (const LoadedPack* pack : used_) {
    for (const OpEntry& op : pack->ops) offers.push_back(&op);
    for (const RewriteEntry& rewrite : pack->rewrites) rewrites_.push_back(&rewrite);
  }
  std::stable_sort(rewrites_.begin(), rewrites_.end(), [](auto* a, auto* b) { return a->stage < b->stage; });
  const auto chosen_for = [&](const OpEntry* op) {
    const auto choice = choices.by_op.find(op->name());
    return choice != choices.by_op.end() ? choice->second : nullptr;
  };
  std::stable_partition(offers.begin(), offers.end(), [&](const OpEntry* op) { return chosen_for(op) == op->pack; });

  // Schemas first, since a pack may extend an op that a later one defines.
  std::map<std::string, const LoadedPack*> definers;
  for (const OpEntry* op : offers) {
    if (!op->defined) continue;
    const std::string name = op->name();
    // A chosen pack's op keeps its meaning at the opsets for which only another pack has a schema.
    const LoadedPack* first = definers.emplace(name, op->pack).first->second;
    if (first != op->pack && first == chosen_for(op)) continue;
    const auto [slot, is_new] = ops_[name].try_emplace(op->since, *op);
    if (!is_new) continue;
    slot->second.shape_rule = {};
    slot->second.rules = {};
    slot->second.kernels.clear();
  }
  for (const OpEntry* op : offers) {
    if (const OpEntry* schema = find(op->domain, op->op_type, op->since)) {
      merge(const_cast<OpEntry&>(*schema), *op);
    } else if (!op->defined) {
      notes_.push_back(text("pack ", op->pack->name, " extends ", op->name(), ", which no pack defines"));
    }
  }
  for (const RewriteEntry* rewrite : rewrites_) {
    if (rewrite->op.empty() || ops_.contains(rewrite->op)) continue;
    notes_.push_back(text("pack ", rewrite->rule.pack->name, " has the rewrite '", rewrite->name, "' of ", rewrite->op,
                          ", which no pack defines"));
  }
}

/// One of each name.
void Registry::pick_packs(const PackChoices& choices) {
  std::map<std::string, const LoadedPack*> named = choices.by_name;
  for (const LoadedPack* pack : packs_) {
    if (!pack->refusal.empty()) continue;
    const LoadedPack* winner = named.emplace(pack->name, pack).first->second;
    if (winner == pack) {
      used_.push_back(pack);
    } else {
      notes_.push_back(text("pack ", pack->name, ": '", winner->file.string(), "' hides '", pack->file.string(), "'"));
    }
  }
}

/// Stops using a pack that lacks one on which it relies, and returns whether there was any.
bool Registry::drop_unsupported_pack() {
  for (const LoadedPack* pack : used_) {
    for (const auto& [name, least] : pack->relies_on) {
      const auto other = std::ranges::find(used_, name, &LoadedPack::name);
      if (other != used_.end() && strverscmp((*other)->version.c_str(), least.c_str()) >= 0) continue;
      notes_.push_back(text("pack ", pack->name, " is not used: it relies on the pack ", name,
                            least.empty() ? "" : " in version " + least + " or later",
                            other == used_.end() ? ", which is missing" : ", but that is " + (*other)->version));
      log::warning(notes_.back());
      std::erase(used_, pack);
      return true;
    }
  }
  return false;
}

void Registry::merge(OpEntry& into, const OpEntry& from) {
  const auto lost = [&](const std::string& what, const LoadedPack* winner) {
    if (winner == from.pack) return;
    notes_.push_back(text(from.name(), "-", into.since, ": the ", what, " of pack ", winner->name,
                          " hides that of pack ", from.pack->name));
  };
  // A second definition may mean something else by the same name, so none of its parts serve the first.
  if (from.defined && from.pack != into.pack) return lost("definition", into.pack);

  const auto claim = [&](auto& slot, const auto& offered, const char* what) {
    if (offered && slot) lost(what, slot.pack);
    if (!slot) slot = offered;
  };
  claim(into.shape_rule, from.shape_rule, "shape rule");
  claim(into.rules[TENON_RULE_GRADIENT], from.rules[TENON_RULE_GRADIENT], "gradient");
  claim(into.rules[TENON_RULE_EXPANSION], from.rules[TENON_RULE_EXPANSION], "expansion");
  claim(into.rules[TENON_RULE_SIMPLIFY], from.rules[TENON_RULE_SIMPLIFY], "simplification");
  for (const KernelEntry& kernel : from.kernels) {
    for (const KernelEntry& earlier : into.kernels) {
      const TypeSet both(earlier.types.mask & kernel.types.mask);
      if (earlier.device != kernel.device || both.mask == 0 || earlier.accepts != nullptr) continue;
      lost(text(kernel.device, " kernel for ", both), earlier.pack);
    }
    into.kernels.push_back(kernel);
    if (kernel.device == "cpu" && from.pack != into.pack) into.is_overridden = true;
  }
  if (!from.defined) into.examples.insert(into.examples.end(), from.examples.begin(), from.examples.end());
  for (const std::string& role : from.roles) {
    const auto [holder, is_new] = roles_.emplace(role, &into);
    if (!is_new) lost("role " + role, holder->second->pack);
  }
}

std::vector<std::string> Registry::devices() const {
  std::set<std::string> names = {"cpu"};
  for (const LoadedPack* pack : used_) {
    for (const DeviceEntry& entry : pack->devices) names.insert(entry.name);
  }
  return {names.begin(), names.end()};
}

const DeviceEntry* Registry::device(std::string_view name) const {
  for (const LoadedPack* pack : used_) {
    for (const DeviceEntry& entry : pack->devices) {
      if (entry.name == name) return &entry;
    }
  }
  return nullptr;
}

std::shared_ptr<Device> Registry::open_device(const std::string& spelling) const {
  constexpr int64_t most_devices = 1024;
  const size_t colon = spelling.find(':');
  const std::string wanted = spelling.substr(0, colon);
  const DeviceEntry* entry = device(lowercase(wanted));
  require(entry != nullptr, "no pack offers the device '", wanted, "'", suggest(wanted, devices()));
  const auto open = [&] {
    const int64_t index = colon == std::string::npos ? default_index(*this, entry->name)
                                                     : Setting(spelling.substr(colon + 1)).as_integer();
    require(index >= 0 && index < most_devices, "there is no number ", index);
    return std::make_shared<Device>(entry->name, entry->functions, static_cast<int>(index));
  };
  return within([&] { return "the device '" + spelling + "'"; }, open);
}

const OpEntry* Registry::find(std::string_view domain, std::string_view op_type, int opset) const {
  const auto versions = ops_.find(qualified(domain, op_type));
  if (versions == ops_.end()) return nullptr;
  const auto later = opset == 0 ? versions->second.end() : versions->second.upper_bound(opset);
  return later == versions->second.begin() ? nullptr : &std::prev(later)->second;
}

int Registry::newest_opset(const std::string& domain) const {
  int newest = 0;
  for (const LoadedPack* pack : used_) {
    if (pack->opsets.contains(domain)) newest = std::max(newest, pack->opsets.at(domain));
  }
  return newest;
}

const OpEntry* Registry::role(std::string_view name) const {
  const auto found = roles_.find(name);
  return found == roles_.end() ? nullptr : found->second;
}

const OpEntry& Registry::required_role(std::string_view name) const {
  const OpEntry* op = role(name);
  require(op != nullptr, "an op is missing; no pack offers one for the role '", name, "'");
  return *op;
}

std::vector<std::string> Registry::roles(std::string_view prefix) const {
  std::vector<std::string> names;
  for (const auto& [name, op] : roles_) {
    if (name.starts_with(prefix)) names.push_back(name.substr(prefix.size()));
  }
  return names;
}

const void* Registry::service(const std::string& name) const {
  for (const LoadedPack* pack : used_) {
    if (pack->services.contains(name)) return pack->services.at(name);
  }
  return nullptr;
}

}  // namespace tenon
