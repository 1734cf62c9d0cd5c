#include "core/run/arena.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "core/tensor/memory.hpp"
#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

/// Best fit, with neighbouring gaps joined.
class FreeList {
 public:
  size_t take(size_t bytes) {
    const auto fit = by_size_.lower_bound({bytes, 0});
    if (fit != by_size_.end()) {
      const auto [size, offset] = *fit;
      remove(offset);
      if (size > bytes) add(offset + bytes, size - bytes);
      return offset;
    }
    size_t offset = end_;
    if (!by_offset_.empty() && by_offset_.rbegin()->first + by_offset_.rbegin()->second == end_) {
      offset = by_offset_.rbegin()->first;
      remove(offset);
    }
    if (__builtin_add_overflow(offset, bytes, &end_) || end_ > INT64_MAX) {
      fail("out of memory: the graph's values need more bytes than can be counted");
    }
    return offset;
  }

  void give(size_t offset, size_t bytes) {
    if (by_offset_.contains(offset + bytes)) bytes += remove(offset + bytes);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      if (--before; before->first + before->second == offset) {
        offset = before->first;
        bytes += remove(offset);
      }
    }
    add(offset, bytes);
  }

  size_t end() const { return end_; }

 private:
  void add(size_t offset, size_t bytes) {
    by_offset_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  size_t remove(size_t offset) {
    const size_t bytes = by_offset_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t end_ = 0;
};

/// Up to a line more than is asked for, so that buffers whose size is a power of two do not share cache sets.
size_t padded(const Reservation& reservation) { return (reservation.bytes / memory_alignment + 1) * memory_alignment; }

/// Returns the bytes needed in all.
size_t place_in_arena(std::vector<Reservation>& reservations) {
  std::vector<Reservation*> starting;
  for (Reservation& reservation : reservations) starting.push_back(&reservation);
  std::vector<Reservation*> ending = starting;
  std::stable_sort(starting.begin(), starting.end(), [](auto* a, auto* b) { return a->first_step < b->first_step; });
  std::stable_sort(ending.begin(), ending.end(), [](auto* a, auto* b) { return a->last_step < b->last_step; });
  FreeList memory;
  auto ended = ending.begin();
  for (Reservation* reservation : starting) {
    for (; (*ended)->last_step < reservation->first_step; ++ended) memory.give((*ended)->offset, padded(**ended));
    reservation->offset = memory.take(padded(*reservation));
  }
  return memory.end();
}

/// A buffer that grew by a token's worth will do so again. A larger step, as to a longer batch, says nothing.
size_t room_for(size_t bytes, size_t earlier) {
  constexpr size_t small_growth = 4096;
  const bool creeps = earlier < bytes && bytes - earlier <= std::max(bytes / 16, small_growth);
  return creeps ? bytes + std::max(bytes / 4, 4 * small_growth) : bytes;
}

}  // namespace

void ArenaLayout::place(std::span<Reservation* const> reservations) {
  const auto lives_alike = [](const Reservation* now, const Reservation& room) {
    return now->first_step == room.first_step && now->last_step == room.last_step;
  };
  const auto serves = [](const Reservation* now, const Reservation& room) {
    constexpr size_t harmless_waste = size_t{64} << 10;
    return now->bytes <= room.bytes && room.bytes <= 2 * now->bytes + harmless_waste;
  };
  const bool is_alike = std::ranges::equal(reservations, rooms_, lives_alike);
  if (!is_alike || !std::ranges::equal(reservations, rooms_, serves)) {
    rooms_.resize(reservations.size());
    for (size_t i = 0; i < rooms_.size(); ++i) {
      rooms_[i] = *reservations[i];
      if (is_alike) rooms_[i].bytes = room_for(rooms_[i].bytes, asked_[i]);
    }
    bytes_ = place_in_arena(rooms_);
  }
  asked_.resize(rooms_.size());
  for (size_t i = 0; i < rooms_.size(); ++i) {
    reservations[i]->offset = rooms_[i].offset;
    asked_[i] = reservations[i]->bytes;
  }
}

}  // namespace tenon
