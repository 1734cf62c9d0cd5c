#pragma once

#include <filesystem>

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

}  // namespace tenon
