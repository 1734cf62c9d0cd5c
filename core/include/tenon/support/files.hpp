// Files, with errors that name them.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace tenon {

/// A file's bytes, mapped read-only for as long as a copy of `owner` lives.
struct MappedFile {
  explicit MappedFile(const std::filesystem::path& file);

  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

/// Writes the parts, one after another, so that a crash or a full disk leaves the old file or the whole new one.
void write_atomically(const std::filesystem::path& file, std::span<const std::string_view> parts);
inline void write_atomically(const std::filesystem::path& file, std::string_view bytes) {
  write_atomically(file, {&bytes, 1});
}

}  // namespace tenon
