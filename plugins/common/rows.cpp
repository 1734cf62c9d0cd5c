#include "plugins/common/rows.hpp"

#include <cstring>

#include "tenon/sdk/threads.hpp"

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
    prefetch_row(updates + later * width, width * sizeof(T));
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
constexpr int64_t batch_entries = 1024;

using Combiner = void (*)(const RowPairs&, const int64_t* entries, int64_t count, const void* list, void* table);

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

void check_indices(TensorView indices, int64_t size, int64_t* positions, Negative negative) {
  parallel_for(indices.count(), thread_bytes / sizeof(int64_t), [&](int64_t begin, int64_t end) {
    const int64_t* given = indices.raw<int64_t>();
    if (indices.dtype() != DType::int64) {
      load_as(indices.dtype(), indices.raw() + begin * size_of(indices.dtype()), end - begin, positions + begin);
      given = positions;
    }
    for (int64_t i = begin, limit = size; i < end; ++i) positions[i] = checked_index(given[i], limit, negative);
  });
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

// Each thread owns a range of rows and picks out their entries, so nothing is locked or summed twice.
void scatter_rows(const RowPairs& pairs, Combine combine, TensorView list, TensorView table) {
  if (list.count() == 0) return;
  const Combiner combiner = choose_combiner(combine, table.dtype());
  const int64_t row_bytes = pairs.width * size_of(table.dtype());
  const int64_t shares = ceil_div(pairs.outer * pairs.count * (row_bytes + lookup_bytes), thread_bytes);
  const int64_t rows = pairs.outer * pairs.rows;
  const std::byte* from = list.raw();
  std::byte* to = table.raw();
  parallel_for(rows, std::max<int64_t>(rows / shares, 1), [&](int64_t begin, int64_t end) {
    for_stretches(begin, end, pairs.rows, [&](int64_t outer, int64_t first, int64_t last) {
      scatter_range(pairs, combiner, first, last, from + outer * pairs.count * row_bytes,
                    to + outer * pairs.rows * row_bytes);
    });
  });
}

}  // namespace tenon
#endif
