// A registry, as plain data for those outside the core.
#include "core/packs/registry.hpp"
#include "tenon/packs.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

AttributeInfo info_of(const AttributeSchema& attribute) {
  return {.name = attribute.value.name,
          .type = ir::attribute_type_name(attribute.value.type),
          .fallback = attribute.has_default ? std::optional(to_text(attribute.value)) : std::nullopt,
          .is_required = (attribute.flags & TENON_PARAM_REQUIRED) != 0,
          .choices = attribute.choices};
}

OpInfo info_of(const OpEntry& op) {
  const auto giver = [&](int rule) { return op.rules[rule] ? op.rules[rule].pack->name : ""; };
  OpInfo info{op, op.defined};
  for (const AttributeSchema& attribute : op.attributes) info.attributes.push_back(info_of(attribute));
  for (const KernelEntry& kernel : op.kernels) info.kernels.push_back({kernel.device, kernel.types, kernel.pack->name});
  info.gradient_pack = giver(TENON_RULE_GRADIENT);
  info.expansion_pack = giver(TENON_RULE_EXPANSION);
  return info;
}

PackInfo info_of(const LoadedPack& pack) {
  PackInfo info{pack.name, pack.version, pack.file, pack.refusal, static_cast<int>(pack.needed_minor)};
  for (const OpEntry& op : pack.ops) info.ops.push_back(info_of(op));
  for (const RewriteEntry& rewrite : pack.rewrites) info.rewrites.push_back(rewrite.name);
  for (const AttributeSchema& option : pack.options) info.options.push_back(option.value.name);
  for (const auto& [name, table] : pack.services) info.services.push_back(name);
  return info;
}

}  // namespace

const OpInfo* Catalog::find(const std::string& qualified_name, int opset) const {
  const auto versions = ops.find(qualified_name);
  if (versions == ops.end()) return nullptr;
  const auto later = opset == 0 ? versions->second.end() : versions->second.upper_bound(opset);
  return later == versions->second.begin() ? nullptr : &std::prev(later)->second;
}

Catalog list_packs(const SessionOptions& options) {
  const std::shared_ptr<const Registry> registry = Registry::discover(options.plugins, options.packs);
  Catalog catalog{.notes = registry->notes()};
  for (const LoadedPack* pack : registry->packs()) catalog.packs.push_back(info_of(*pack));
  for (const auto& [name, versions] : registry->ops()) {
    for (const auto& [since, op] : versions) catalog.ops[name][since] = info_of(op);
  }
  return catalog;
}

std::vector<std::string> list_devices(const SessionOptions& options) {
  return Registry::discover(options.plugins, options.packs)->devices();
}

void check_device(const SessionOptions& options) {
  if (lowercase(options.device) != "cpu")
    Registry::discover(options.plugins, options.packs)->open_device(options.device);
}

}  // namespace tenon
