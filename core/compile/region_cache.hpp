// Compiled regions on disk. A file's name has a digest of all that its content depends on, so none is ever stale.
#pragma once

#include <filesystem>
#include <optional>

#include "core/compile/emitter.hpp"

namespace tenon {

class RegionCache {
 public:
  RegionCache(const ir::Graph& region, const LoadedPack& pack, const Context& context);

  /// Empty if the user has no folder for caches.
  const std::filesystem::path& file() const { return file_; }
  /// The bytes, or nothing if there is no file. A damaged one is an error.
  std::optional<Tensor> read() const;
  /// A failure is only a warning.
  void write(std::string_view bytes) const;

 private:
  std::string header_for(std::string_view bytes) const;

  std::string key_;
  std::filesystem::path file_;
};

}  // namespace tenon
