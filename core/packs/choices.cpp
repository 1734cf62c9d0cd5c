#include "core/packs/choices.hpp"

#include <set>

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

/// The first in search order. A pin of "1.2" is met by 1.2 and 1.2.5, but not by 1.20.
const LoadedPack& pinned_pack(const Setting& entry, const Setting& pin, const std::vector<const LoadedPack*>& found) {
  std::vector<std::string> names;
  std::vector<std::string> others;
  for (const LoadedPack* pack : found) {
    if (pack->refusal.empty()) names.push_back(pack->name);
    if (pack->name != entry.key) continue;
    const bool meets = !pin || (pack->version + ".").starts_with(pin.as_string() + ".");
    if (meets && pack->refusal.empty()) return *pack;
    others.push_back(text(pack->version, " in '", pack->file.string(), "'", meets ? ", which is refused" : ""));
  }
  if (others.empty()) entry.refuse(text("no pack named '", entry.key, "' was found", suggest(entry.key, names)));
  entry.refuse(text(pin ? "version " + pin.text : "the pack", " is wanted, but there is only ", join(others, " and ")));
}

/// The qualified names of the pack's ops that `wanted` names, with or without its domain.
std::set<std::string> chosen_ops(const Setting& wanted, const LoadedPack& pack) {
  std::set<std::string> all;
  std::set<std::string> chosen;
  for (const OpEntry& op : pack.ops) {
    const std::string name = op.name();
    all.insert(name);
    if (wanted.as_string() == name || wanted.text == op.op_type) chosen.insert(name);
  }
  if (!chosen.empty()) return chosen;
  wanted.refuse(text("the pack has no op '", wanted.text, "'", suggest(wanted.text, {all.begin(), all.end()})));
}

}  // namespace

PackChoices PackChoices::read(const Setting& setting, const std::vector<const LoadedPack*>& found) {
  PackChoices choices;
  for (const Setting& entry : setting.entries()) {
    const bool is_short = entry.kind == Setting::Kind::scalar;
    if (!is_short) entry.allow_only({"version", "ops"});
    const LoadedPack& pack = pinned_pack(entry, is_short ? entry : entry["version"], found);
    choices.by_name[pack.name] = &pack;
    for (const Setting& wanted : is_short ? std::vector<Setting>() : entry["ops"].as_list()) {
      for (const std::string& op : chosen_ops(wanted, pack)) {
        const LoadedPack* holder = choices.by_op.emplace(op, &pack).first->second;
        if (holder != &pack) wanted.refuse(text(op, " is already given to the pack ", holder->name));
      }
    }
  }
  return choices;
}

}  // namespace tenon
