// The host's memory for tensors and arenas.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tenon {

inline constexpr size_t memory_alignment = 64;

/// Never null, and uninitialized. Large blocks get huge pages and are reused, since fresh ones fault on every page.
std::shared_ptr<void> allocate_bytes(size_t bytes);

/// While it lives, this thread's blocks of at least `least_bytes` are mapped from nameless files in $TMPDIR or
/// /var/tmp, so that the system may keep them on the disk.
class MappingScope {
 public:
  static constexpr size_t never = SIZE_MAX;

  explicit MappingScope(size_t least_bytes);
  MappingScope(const MappingScope&) = delete;
  MappingScope& operator=(const MappingScope&) = delete;
  ~MappingScope();

 private:
  size_t outer_;
};

/// Has the system start reading mapped bytes from their file.
void prefetch_pages(const void* start, size_t bytes);

/// Returns the blocks that wait for reuse to the system.
void release_spare_memory();

}  // namespace tenon
