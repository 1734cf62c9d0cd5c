// The ops of all packs on a search path.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/packs/choices.hpp"

namespace tenon {

/// Where two packs claim one thing, the earlier in the search order has it, unless `choices` says otherwise.
class Registry {
 public:
  /// Searches `first`, then TENON_PLUGIN_PATH, then the installation. Equal sets of files share a registry.
  static std::shared_ptr<const Registry> discover(const std::vector<std::filesystem::path>& first,
                                                  const Setting& choices);
  Registry(std::vector<const LoadedPack*> packs, const PackChoices& choices);

  /// In search order, the refused ones too.
  const std::vector<const LoadedPack*>& packs() const { return packs_; }
  /// Those that are not refused, not hidden by another of their name, and have the packs that they rely on.
  const std::vector<const LoadedPack*>& used() const { return used_; }
  /// By qualified name, and then by `since`.
  const std::map<std::string, std::map<int, OpEntry>, std::less<>>& ops() const { return ops_; }
  /// A line for each claim that lost to an earlier pack's, or that needs an op or a pack which is not there.
  const std::vector<std::string>& notes() const { return notes_; }
  /// "cpu", and those that packs add.
  std::vector<std::string> devices() const;
  /// Opens a stream. `spelling` is a name, or a name and an index as in "cuda:1".
  std::shared_ptr<Device> open_device(const std::string& spelling) const;
  /// Null if no pack adds it.
  const DeviceEntry* device(std::string_view name) const;

  /// The schema in force at an opset, where 0 is the newest; null if there is none.
  const OpEntry* find(std::string_view domain, std::string_view op_type, int opset) const;
  bool is_newest(const OpEntry& op) const { return &op == find(op.domain, op.op_type, 0); }
  /// 0 if no pack says.
  int newest_opset(const std::string& domain) const;
  /// The op that plays a role; null if none does.
  const OpEntry* role(std::string_view name) const;
  /// The same, but an error if none does.
  const OpEntry& required_role(std::string_view name) const;
  /// What follows `prefix` in the roles that start with it: the losses, for "loss:".
  std::vector<std::string> roles(std::string_view prefix) const;
  const void* service(const std::string& name) const;
  /// In order of stage.
  const std::vector<const RewriteEntry*>& rewrites() const { return rewrites_; }

 private:
  void pick_packs(const PackChoices& choices);
  bool drop_unsupported_pack();
  void merge(OpEntry& into, const OpEntry& from);

  std::vector<const LoadedPack*> packs_;
  std::vector<const LoadedPack*> used_;
  std::map<std::string, std::map<int, OpEntry>, std::less<>> ops_;
  std::map<std::string, const OpEntry*, std::less<>> roles_;
  std::vector<const RewriteEntry*> rewrites_;
  std::vector<std::string> notes_;
};

}  // namespace tenon
