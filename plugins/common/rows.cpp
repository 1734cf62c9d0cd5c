#include "plugins/common/rows.hpp"

#include <atomic>
#include <cstring>
#include <limits>

#define HWY_TARGET_INCLUDE "plugins/common/rows.cpp"
#include "plugins/common/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tenon::HWY_NAMESPACE {
namespace {

template <Combine combine, class T>
HWY_INLINE T combined(T old, T update) {
  if constexpr (combine == Combine::replace) return update;
  if constexpr (combine == Combine::add) return old + update;
  if constexpr (combine == Combine::multiply) return old * update;
  const T best = combine == Combine::max ? (update > old ? update : old) : (update < old ? update : old);
  return update != update ? update : best;  // NOLINT(misc-redundant-expression): true for NaN
}

template <Combine combine, class T>
HWY_INLINE void combine_row(T* __restrict row, const T* __restrict update, int64_t width) {
  for (int64_t i = 0; i < width; ++i) row[i] = combined<combine>(row[i], update[i]);
}

/// Combines the listed entries into their rows.
template <Combine combine, class T>
void combine_entries(const RowPairs& pairs, const int64_t* entries, int64_t count, const void* list, void* table) {
  const int64_t width = pairs.width;
  const int64_t* positions = pairs.positions;
  const auto* updates = static_cast<const T*>(list);
  auto* rows = static_cast<T*>(table);
  if (width == 1) {
    for (int64_t k = 0; k < count; ++k) {
      T& target = rows[positions[entries[k]]];
      target = combined<combine>(target, updates[entries[k]]);
    }
    return;
  }
  for (int64_t k = 0; k < count; ++k) {
    const int64_t later = entries[std::min(k + rows_ahead, count - 1)];
    prefetch_row<true>(updates + later * width, width * sizeof(T));
    prefetch_row(rows + positions[later] * width, width * sizeof(T));
    combine_row<combine>(rows + positions[entries[k]] * width, updates + entries[k] * width, width);
  }
}

template <class T>
auto combiner(Combine combine) {
  switch (combine) {
    case Combine::add: return combine_entries<Combine::add, T>;
    case Combine::multiply: return combine_entries<Combine::multiply, T>;
    case Combine::max: return combine_entries<Combine::max, T>;
    default: return combine_entries<Combine::min, T>;
  }
}

}  // namespace
}  // namespace tenon::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon {
namespace {

/// Less than this is handled faster than another thread starts.
constexpr int64_t thread_bytes = 65536;
/// Looking a row up costs about as much as moving this many bytes.
constexpr int64_t lookup_bytes = 16;
/// Entries are picked out in batches that stay in the L1 cache.
constexpr int64_t batch_entries = 2048;

/// A list that is larger than the caches, and several times its table's size, is worth scattering in halves.
constexpr size_t halved_bytes = size_t{16} << 20;
constexpr int64_t halved_ratio = 4;

using Combiner = RowScatter::Combiner;

Combiner choose_combiner(Combine combine, DType dtype) {
  Combiner chosen = nullptr;
  if (combine == Combine::replace) {
    dispatch_size(dtype,
                  [&](auto zero) { chosen = HWY_STATIC_DISPATCH(combine_entries)<Combine::replace, decltype(zero)>; });
  } else if (dtype == DType::float32) {
    chosen = TENON_DISPATCH(combiner<float>)(combine);
  } else {
    // Unsigned sums and products have the same bits, and may overflow.
    const bool wraps = dtype == DType::int64 && (combine == Combine::add || combine == Combine::multiply);
    dispatch<double, int64_t, uint64_t>(wraps ? DType::uint64 : dtype, [&](auto zero) {
      chosen = HWY_STATIC_DISPATCH(combiner)<decltype(zero)>(combine);
    });
  }
  return chosen;
}

/// Combines the entries that go with rows [first, last) of one table.
void scatter_range(const RowPairs& pairs, Combiner combiner, int64_t first, int64_t last, const void* list,
                   void* table) {
  const int64_t* positions = pairs.positions;
  int64_t entries[batch_entries];
  for (int64_t start = 0; start < pairs.count; start += batch_entries) {
    const int64_t end = std::min(start + batch_entries, pairs.count);
    int64_t count = 0;
    for (int64_t entry = start; entry < end; ++entry) {  // without a branch, which would be unpredictable
      entries[count] = entry;
      count += static_cast<uint64_t>(positions[entry] - first) < static_cast<uint64_t>(last - first);
    }
    combiner(pairs, entries, count, list, table);
  }
}

void fill_identity_range(DType dtype, Combine combine, std::byte* to, int64_t count) {
  if (combine == Combine::replace || combine == Combine::add) {
    std::memset(to, 0, count * size_of(dtype));
    return;
  }
  dispatch<float, double, int64_t, uint64_t>(dtype, [&](auto identity) {
    using Limits = std::numeric_limits<decltype(identity)>;
    if (combine == Combine::multiply) identity = 1;
    if (combine == Combine::min) identity = Limits::has_infinity ? Limits::infinity() : Limits::max();
    if (combine == Combine::max) identity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    std::fill_n(reinterpret_cast<decltype(identity)*>(to), count, identity);
  });
}

template <class T>
void gather_elements(const int64_t* positions, int64_t count, const std::byte* table, std::byte* list) {
  for (int64_t e = 0; e < count; ++e) std::memcpy(list + e * sizeof(T), table + positions[e] * sizeof(T), sizeof(T));
}

void gather_range(const int64_t* positions, int64_t count, int64_t row_bytes, const std::byte* table, std::byte* list) {
  if (row_bytes == 1) return gather_elements<uint8_t>(positions, count, table, list);
  if (row_bytes == 2) return gather_elements<uint16_t>(positions, count, table, list);
  if (row_bytes == 4) return gather_elements<uint32_t>(positions, count, table, list);
  if (row_bytes == 8) return gather_elements<uint64_t>(positions, count, table, list);
  for (int64_t e = 0; e < count; ++e) {
    prefetch_row(table + positions[std::min(e + rows_ahead, count - 1)] * row_bytes, row_bytes);
    std::memcpy(list + e * row_bytes, table + positions[e] * row_bytes, row_bytes);
  }
}

/// Calls f(outer, first, last) for the parts of [begin, end) that lie in each stretch of `length`.
template <class F>
void for_stretches(int64_t begin, int64_t end, int64_t length, F f) {
  for (int64_t outer = begin / length; outer * length < end; ++outer) {
    f(outer, std::max<int64_t>(begin - outer * length, 0), std::min(end - outer * length, length));
  }
}

}  // namespace

const int64_t* check_indices(TensorView indices, int64_t size, int64_t* buffer, Negative negative) {
  constexpr int64_t grain = thread_bytes / sizeof(int64_t);
  if (indices.dtype() == DType::int64) {
    const auto* given = indices.raw<int64_t>();
    std::atomic<bool> are_positions = true;
    parallel_for(indices.count(), grain, [&](int64_t begin, int64_t end) {
      uint64_t signs = 0;  // of the distances to both ends of the axis
      for (int64_t i = begin; i < end; ++i) signs |= given[i] | (size - 1 - static_cast<uint64_t>(given[i]));
      if (static_cast<int64_t>(signs) < 0) are_positions = false;
    });
    if (are_positions) return given;
  }
  parallel_for(indices.count(), grain, [&](int64_t begin, int64_t end) {
    load_as(indices.dtype(), indices.raw() + begin * size_of(indices.dtype()), end - begin, buffer + begin);
    for (int64_t i = begin, limit = size; i < end; ++i) buffer[i] = checked_index(buffer[i], limit, negative);
  });
  return buffer;
}

void gather_rows(const RowPairs& pairs, TensorView table, TensorView list) {
  if (list.count() == 0) return;
  const int64_t row_bytes = pairs.width * size_of(table.dtype());
  const int64_t grain = ceil_div(thread_bytes, row_bytes + lookup_bytes);
  const std::byte* from = table.raw();
  std::byte* to = list.raw();
  parallel_for(pairs.outer * pairs.count, grain, [&](int64_t begin, int64_t end) {
    for_stretches(begin, end, pairs.count, [&](int64_t outer, int64_t first, int64_t last) {
      gather_range(pairs.positions + first, last - first, row_bytes, from + outer * pairs.rows * row_bytes,
                   to + (outer * pairs.count + first) * row_bytes);
    });
  });
}

void fill_identity(TensorView table, Combine combine) {
  const int64_t size = size_of(table.dtype());
  parallel_for(table.count(), thread_bytes / size, [&](int64_t begin, int64_t end) {
    fill_identity_range(table.dtype(), combine, table.raw() + begin * size, end - begin);
  });
}

RowScatter::RowScatter(const Prepare& p, Combine combine, TypeView list, TypeView table)
    : combine_(combine), combiner_(choose_combiner(combine, table.dtype())) {
  if (combine != Combine::replace && list.bytes() >= halved_bytes && list.count() >= halved_ratio * table.count()) {
    spare_ = p.scratch<std::byte>(static_cast<int64_t>(table.bytes()));
  }
}

// Each thread owns a range of rows and picks out their entries, so nothing is locked.
void RowScatter::operator()(const Call& call, const RowPairs& pairs, TensorView list, TensorView table) const {
  if (list.count() == 0) return;
  if (spare_ && pairs.outer == 1) return scatter_halves(pairs, list, table, (*spare_)(call));
  const int64_t row_bytes = pairs.width * size_of(table.dtype());
  const int64_t shares = ceil_div(pairs.outer * pairs.count * (row_bytes + lookup_bytes), thread_bytes);
  const int64_t rows = pairs.outer * pairs.rows;
  const std::byte* from = list.raw();
  std::byte* to = table.raw();
  parallel_for(rows, std::max<int64_t>(rows / shares, 1), [&](int64_t begin, int64_t end) {
    for_stretches(begin, end, pairs.rows, [&](int64_t outer, int64_t first, int64_t last) {
      scatter_range(pairs, combiner_, first, last, from + outer * pairs.count * row_bytes,
                    to + outer * pairs.rows * row_bytes);
    });
  });
}

// Picking entries out of a list costs nearly as much memory traffic as reading all of it. So each half of the list
// goes into a table of its own, and a thread reads only one half.
void RowScatter::scatter_halves(const RowPairs& pairs, TensorView list, TensorView table, std::byte* spare) const {
  const int64_t size = size_of(table.dtype());
  const int64_t row_bytes = pairs.width * size;
  const int64_t middle = pairs.count / 2;
  parallel_for(2 * pairs.rows, 1, [&](int64_t begin, int64_t end) {
    for_stretches(begin, end, pairs.rows, [&](int64_t half, int64_t first, int64_t last) {
      if (half == 1)
        fill_identity_range(table.dtype(), combine_, spare + first * row_bytes, (last - first) * pairs.width);
      const RowPairs part{pairs.positions + half * middle, half == 0 ? middle : pairs.count - middle, pairs.rows,
                          pairs.width};
      scatter_range(part, combiner_, first, last, list.raw() + half * middle * row_bytes,
                    half == 0 ? table.raw() : spare);
    });
  });
  parallel_for(table.count(), thread_bytes / size, [&](int64_t begin, int64_t end) {
    const int64_t only = 0;  // the range is one wide row
    combiner_({&only, 1, 1, end - begin}, &only, 1, spare + begin * size, table.raw() + begin * size);
  });
}

}  // namespace tenon
#endif
