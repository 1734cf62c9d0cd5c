// The packs that a session would find, and adding one without a file.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tenon/schema.hpp"
#include "tenon/session.hpp"

namespace tenon {

struct AttributeInfo {
  std::string name;
  std::string type;                     ///< "int", "floats"
  std::optional<std::string> fallback;  ///< its default, as a user would write it
  bool is_required = false;
  std::vector<std::string> choices;
};

struct KernelInfo {
  std::string device;
  TypeSet types;
  std::string pack;
};

struct OpInfo : Schema {
  bool is_defined = false;  ///< false where a pack only extends another's op
  std::vector<AttributeInfo> attributes;
  std::vector<KernelInfo> kernels;  ///< in the order in which they are asked
  std::string gradient_pack;        ///< that gives the rule; empty if none does
  std::string expansion_pack;       ///< likewise
};

struct PackInfo {
  std::string name;
  std::string version;
  std::filesystem::path file;
  std::string refusal;      ///< empty if it loaded
  int needed_minor = 0;     ///< version of the interface
  std::vector<OpInfo> ops;  ///< what this pack gives each
  std::vector<std::string> rewrites;
  std::vector<std::string> options;
  std::vector<std::string> services;
};

struct Catalog {
  /// The version in force at an opset, where 0 is the newest; null if there is none.
  const OpInfo* find(const std::string& qualified_name, int opset) const;

  std::vector<PackInfo> packs;  ///< in search order, the refused and the hidden ones too
  /// What all packs give each op, by qualified name and then by `since`.
  std::map<std::string, std::map<int, OpInfo>> ops;
  /// A line for each claim that lost to an earlier pack's, or that extends an op which no pack defines.
  std::vector<std::string> notes;
};

Catalog list_packs(const SessionOptions& options = {});

/// "cpu", and the devices that packs add, present or not.
std::vector<std::string> list_devices(const SessionOptions& options = {});
/// Fails, with the reason, unless a session could open `options.device`.
void check_device(const SessionOptions& options);

/// Adds a pack for all later sessions of this process. `entry` is called once, before this returns, and does what a
/// library's tenon_pack_entry does. The pack comes after a session's `plugins` and before all others, an earlier one of
/// this kind too. A mistake in it is an Error.
void register_pack(const std::function<TenonStatus(const TenonHost* host, TenonPack* pack)>& entry);

/// Names the folders of the packs that a package manager has installed. No other thread may be loading packs.
void set_packaged_packs(std::vector<std::filesystem::path> folders);

/// The parent of libtenon.so's folder.
std::filesystem::path installation_prefix();

}  // namespace tenon
