// Placing buffers in one block of memory by their lifetimes.
#pragma once

#include <cstddef>
#include <span>

namespace tenon {

struct Reservation {
  size_t bytes;
  int first_step;
  int last_step;
  size_t offset = 0;
};

/// Sets the offsets so that buffers which live at the same step do not overlap, and returns the bytes needed in all.
size_t place_in_arena(std::span<Reservation* const> reservations);

}  // namespace tenon
