// Files in which weights stay, instead of being read into memory.
//
// Renaming another file over one does no harm to its mapping, but writing into it would. So the process takes a read
// lease (see fcntl(2)): the system holds a writer back until a thread here has moved the mapping to a private copy.
#pragma once

#include "tenon/support/files.hpp"

namespace tenon {

struct WeightFile : MappedFile {
  explicit WeightFile(const std::filesystem::path& file);

  /// Whether the bytes stay as they are, whatever happens to the file. They do not if it is small, someone else's, or
  /// on a file system without leases; then whoever needs them for long copies them.
  bool lasts = false;
};

/// If the bytes are a WeightFile's, takes their pages out of this process's memory until they are read again.
void release_pages(const void* start, size_t bytes);

}  // namespace tenon
