// A session's say over the packs on its search path: the key `packs`.
#pragma once

#include <compare>
#include <map>
#include <string>
#include <vector>

#include "core/packs/pack.hpp"
#include "tenon/setting.hpp"

namespace tenon {

struct PackChoices {
  /// Reads {pack: version} or {pack: {version, ops}}. One that no pack of `found` meets is an error.
  static PackChoices read(const Setting& setting, const std::vector<const LoadedPack*>& found);

  auto operator<=>(const PackChoices&) const = default;  // NOLINT(modernize-use-nullptr): its 0 is no pointer

  std::map<std::string, const LoadedPack*> by_name;  ///< which file serves, of those that have a pack's name
  std::map<std::string, const LoadedPack*> by_op;    ///< which pack comes first for a qualified op
};

}  // namespace tenon
