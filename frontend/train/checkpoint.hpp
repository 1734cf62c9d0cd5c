#pragma once

#include <filesystem>
#include <optional>

#include "frontend/data/formats.hpp"
#include "tenon/setting.hpp"

namespace tenon {

/// A checkpoint that cannot be read, or whose checksum does not match.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

/// Adds the format's version and a checksum to the metadata.
void write_checkpoint(const std::filesystem::path& file, Safetensors content);
Safetensors read_checkpoint(const std::filesystem::path& file);

/// An entry of a checkpoint's metadata.
Setting saved(const Safetensors& checkpoint, const std::string& key);
/// For the keys that the first release did not write.
Setting saved_or(const Safetensors& checkpoint, const std::string& key, const std::string& otherwise);

/// Whether a safetensors file calls itself a checkpoint of Tenon's, in any format; nothing if it is too damaged to
/// tell.
std::optional<bool> has_checkpoint_mark(const std::filesystem::path& file);

}  // namespace tenon
