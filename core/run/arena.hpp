// Placing buffers in one block of memory by their lifetimes.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tenon {

struct Reservation {
  size_t bytes;
  int first_step;
  int last_step;
  size_t offset = 0;
};

class ArenaLayout {
 public:
  /// Sets the offsets so that buffers which live at the same step do not overlap. Buffers that are growing little by
  /// little get room to spare, and the last offsets are kept for as long as they serve.
  void place(std::span<Reservation* const> reservations);
  size_t bytes() const { return bytes_; }

 private:
  std::vector<Reservation> rooms_;  // what each buffer has
  std::vector<size_t> asked_;       // and what it last asked for
  size_t bytes_ = 0;
};

}  // namespace tenon
