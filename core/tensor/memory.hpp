// The host's memory for tensors and arenas.
#pragma once

#include <cstddef>
#include <memory>

namespace tenon {

inline constexpr size_t memory_alignment = 64;

/// Never null, and uninitialized. Large blocks get huge pages and are reused, since fresh ones fault on every page.
std::shared_ptr<void> allocate_bytes(size_t bytes);

/// Returns the blocks that wait for reuse to the system.
void release_spare_memory();

}  // namespace tenon
