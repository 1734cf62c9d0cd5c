#pragma once

#include <filesystem>
#include <optional>

#include "frontend/data/formats.hpp"

namespace tenon {

/// A checkpoint that cannot be read, or whose checksum does not match.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

/// Adds the format's version and a checksum to the metadata.
void write_checkpoint(const std::filesystem::path& file, Safetensors content);
Safetensors read_checkpoint(const std::filesystem::path& file);

/// Whether a safetensors file calls itself a checkpoint of Tenon's, in any format; nothing if it is too damaged to
/// tell.
std::optional<bool> has_checkpoint_mark(const std::filesystem::path& file);

}  // namespace tenon
