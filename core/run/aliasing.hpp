// Proving that a plan never writes bytes which a later read needs. It goes by addresses alone, and shares no
// reasoning with the planner.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/run/call.hpp"

namespace tenon {

/// Bytes [begin, end) of the host, or of a device's allocation.
struct Extent {
  static Extent of(const void* data, size_t offset, bool on_device, size_t bytes);
  bool operator==(const Extent&) const = default;

  const void* allocation = nullptr;
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

/// What a step does with memory. Operands are numbers of extents, or -1 where none is read or made.
struct Access {
  std::string label;
  std::vector<int> inputs;
  std::vector<int> outputs;  ///< its scratch too
  std::vector<Alias> views;
  std::vector<Alias> overwrites;
  std::vector<Alias> embeddings;
};

/// The extents in `feeds` hold data from the start, and those in `lasting` must still hold theirs at the end.
void prove_aliasing(const std::vector<Extent>& extents, const std::vector<Access>& steps, const std::vector<int>& feeds,
                    const std::vector<int>& lasting);

}  // namespace tenon
