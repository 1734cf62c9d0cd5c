// Reading and combining a table's rows by index: the loops behind every gather and scatter.
#pragma once

#include <cstddef>

#include "tenon/sdk/kernel.hpp"

namespace tenon {

/// What a negative index means.
enum class Negative { from_end, refused };

/// The position that an index stands for, in [0, size). One out of range is an error.
inline int64_t checked_index(int64_t index, int64_t size, Negative negative = Negative::from_end) {
  if (static_cast<uint64_t>(index) < static_cast<uint64_t>(size)) return index;
  if (negative == Negative::from_end && index < 0 && index >= -size) return index + size;
  fail("the index ", +index, " is out of range for an axis of size ", +size);
}

/// Applies checked_index to a tensor of any integer type. The positions are the tensor's own data where that will do,
/// and are otherwise written to `buffer`.
const int64_t* check_indices(TensorView indices, int64_t size, int64_t* buffer, Negative negative = Negative::from_end);

/// Pairs a table [outer, rows, width] with a list [outer, count, width]: entry e goes with row positions[e].
struct RowPairs {
  const int64_t* positions;
  int64_t count;
  int64_t rows;
  int64_t width;
  int64_t outer = 1;
};

/// The pairs for indexing one axis of a table.
inline RowPairs pairs_along(const Shape& table, int64_t axis, const int64_t* positions, int64_t count) {
  const int at = normalize_axis(axis, table.size());
  return {positions, count, table[at], table.product(at + 1), table.product(0, at)};
}

void gather_rows(const RowPairs& pairs, TensorView table, TensorView list);

/// NaN wins a `max` or a `min`.
enum class Combine { replace, add, multiply, max, min };

/// The types that can be combined. Any type can be replaced.
inline constexpr TypeSet combinable_types = DType::float32 | DType::float64 | DType::int64 | DType::uint64;

/// Fills a table with what leaves an entry unchanged when the two are combined.
void fill_identity(TensorView table, Combine combine);

/// Combines each entry of a list into its row of a table. The order in which a row takes its entries depends on the
/// shapes, but not on the number of threads.
class RowScatter {
 public:
  RowScatter(const Prepare& p, Combine combine, TypeView list, TypeView table);

  void operator()(const Call& call, const RowPairs& pairs, TensorView list, TensorView table) const;

  using Combiner = void (*)(const RowPairs&, const int64_t* entries, int64_t count, const void* list, void* table);

 private:
  void scatter_halves(const RowPairs& pairs, TensorView list, TensorView table, std::byte* spare) const;

  Combine combine_;
  Combiner combiner_;
  std::optional<Scratch<std::byte>> spare_;  // a second table
};

/// Starts loading the first cache lines of a row. The processor's own prefetcher follows longer ones.
/// A row that is `read_once` is kept out of the outer caches.
template <bool read_once = false>
[[gnu::always_inline]] inline void prefetch_row(const void* row, int64_t bytes) {
  constexpr int64_t line = 64;
  for (int64_t at = 0; at < std::min(bytes, 4 * line); at += line)
    __builtin_prefetch(static_cast<const char*>(row) + at, 0, read_once ? 0 : 3);
}

/// How many rows ahead to prefetch: enough to cover the latency of memory.
inline constexpr int64_t rows_ahead = 32;

}  // namespace tenon
