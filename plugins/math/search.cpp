// Finding the least and the greatest elements along an axis.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "plugins/math/autovectorize.hpp"
#include "plugins/math/lines.hpp"

namespace tenon {
namespace {

constexpr TypeSet searchable_types = DType::float32 | DType::float64 | DType::int64 | DType::uint64;

void arg_shape(Infer& c) {
  Dims dims = c.input(0).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  require(dims[axis] != 0, "axis ", axis, " of the shape ", dims, " has no element to choose");
  dims[axis] = 1;
  if (!c.attribute<bool>("keepdims")) dims.erase(axis);
  c.set(0, dims);
}

/// Lines that lie side by side are searched this many at a time, and a dense line is skipped in runs of this length.
constexpr int64_t search_width = 64;

/// Whether an element takes the place of the best one before it. NaN beats all numbers.
template <bool Greatest, class T>
bool beats(T item, T best, int32_t on_ties) {
  const int32_t is_nan = std::isnan(item);
  const int32_t better = (Greatest ? item > best : item < best) | (is_nan & !std::isnan(best));
  const int32_t as_good = (item == best) | is_nan;
  return (better | (on_ties & as_good)) != 0;
}

template <bool Greatest, class T>
int64_t search_line(const T* x, int64_t length, int32_t last) {
  T best = x[0];
  int64_t found = 0;
  for (int64_t first = 0; first < length; first += search_width) {
    const int64_t end = std::min(first + search_width, length);
    int32_t contenders = 0;
    for (int64_t i = first; i < end; ++i) contenders += !(Greatest ? x[i] < best : x[i] > best);
    for (int64_t i = first; contenders > 0 && i < end; ++i) {
      if ((Greatest ? x[i] < best : x[i] > best) || !beats<Greatest>(x[i], best, last)) continue;
      best = x[i];
      found = i;
    }
  }
  return found;
}

/// In a line as short as a classifier's scores, most elements contend, and a branch would be mispredicted.
constexpr int64_t max_short_length = 16;

template <bool Greatest, class T>
int64_t search_short_line(const T* x, int64_t length, int32_t last) {
  int64_t found = 0;
  for (int64_t i = 1; i < length; ++i) found += beats<Greatest>(x[i], x[found], last) * (i - found);
  return found;
}

template <bool Greatest, class T>
void search_lines(const void* input, int64_t length, int64_t stride, int64_t width, int32_t last,
                  int64_t* __restrict y) {
  const T* x = static_cast<const T*>(input);
  if (stride == 1) {
    for (int64_t j = 0; j < width; ++j) {
      const T* line = x + j * length;
      y[j] = length <= max_short_length ? search_short_line<Greatest>(line, length, last)
                                        : search_line<Greatest>(line, length, last);
    }
    return;
  }
  T best[search_width];
  std::copy_n(x, width, best);
  std::fill_n(y, width, 0);
  for (int64_t i = 1; i < length; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      const T item = x[i * stride + j];
      const bool wins = beats<Greatest>(item, best[j], last);
      best[j] = wins ? item : best[j];
      y[j] = wins ? i : y[j];
    }
  }
}

Run prepare_arg(Prepare& p, bool greatest) {
  decltype(&search_lines<true, float>) search = nullptr;
  dispatch<float, double, int64_t, uint64_t>(p.input(0).dtype(), [&]<class T>(T) {
    search = greatest ? vectorized<T, search_lines<true, T>>() : vectorized<T, search_lines<false, T>>();
  });
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  return [lines, search, last = p.attribute<bool>("select_last_index")](Call& call) {
    const TensorView x = call.input(0);
    int64_t* y = call.out<int64_t>(0);
    const auto search_group = [&](int64_t line, int64_t width) {
      search(x.raw() + lines.start(line) * size_of(x.dtype()), lines.length, lines.stride, width, last, y + line);
    };
    if (lines.stride > 1) return lines.for_groups(search_width, search_group);
    parallel_for(lines.count(), lines.grain(1), [&](int64_t begin, int64_t end) { search_group(begin, end - begin); });
  };
}

void define_arg(const Pack& pack, const char* name, const char* doc, bool greatest) {
  pack.op(name, 1)
      .doc(doc)
      .traits(trait::widens_ints)
      .type("T", numbers)
      .input("data", "T")
      .output("reduced", DType::int64)
      .attribute("axis", 0)
      .attribute("keepdims", 1)
      .attribute("select_last_index", 0)
      .shape(arg_shape)
      .kernel(searchable_types, [greatest](Prepare& p) { return prepare_arg(p, greatest); });
}

void top_shape(Infer& c) {
  Dims dims = c.input(0).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  const Dim length = std::exchange(dims[axis], Dim());
  if (c.has_value(1)) {
    const auto k = c.value(1).scalar<int64_t>();
    require(k >= 0 && (!length.known() || k <= length.raw()), "K is ", k, ", but axis ", axis, " has ", length,
            " elements");
    dims[axis] = k;
  }
  c.set(0, dims);
  c.set(1, dims);
}

/// An unsigned number that sorts as x does, with NaN above all else.
template <class T>
uint64_t sort_key(T x) {
  constexpr uint64_t sign = uint64_t{1} << 63;
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(x)) return std::numeric_limits<uint64_t>::max();
    return x < 0 ? ~std::bit_cast<uint64_t>(double{x}) : std::bit_cast<uint64_t>(double{x}) | sign;
  } else {
    return std::is_signed_v<T> ? x ^ sign : x;
  }
}

/// A key and its position, so that ties go to the lower one.
using Candidate = std::pair<uint64_t, int64_t>;

/// Leaves the first k > 0 of a line's elements in `items`, in order. The last of those so far turns most others away.
template <class T>
void select_first(const T* x, const Lines& lines, int64_t k, bool largest, Candidate* items) {
  const auto candidate = [&](int64_t i) { return Candidate(sort_key(x[i * lines.stride]) ^ (largest ? ~0ULL : 0), i); };
  for (int64_t i = 0; i < k; ++i) items[i] = candidate(i);
  std::make_heap(items, items + k);
  T bound = x[items[0].second * lines.stride];
  for (int64_t i = k, length = lines.length, stride = lines.stride; i < length; ++i) {
    if ((largest ? x[i * stride] <= bound : x[i * stride] >= bound) || candidate(i) > items[0]) continue;
    std::pop_heap(items, items + k);
    items[k - 1] = candidate(i);
    std::push_heap(items, items + k);
    bound = x[items[0].second * stride];
  }
  std::sort(items, items + k);
}

Run prepare_top(Prepare& p) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  const auto k = p.value(1).scalar<int64_t>();
  const bool largest = p.attribute<bool>("largest");
  const auto candidates = p.scratch<Candidate>(k * thread_count());
  return [=](Call& call) {
    parallel_for(lines.count(), lines.grain(8), [&](int64_t begin, int64_t end, int thread) {
      Candidate* items = candidates(call) + thread * k;
      dispatch<float, double, int64_t, uint64_t>(call.input(0).dtype(), [&]<class T>(T) {
        for (int64_t line = begin; line < end; ++line) {
          const T* x = call.in<T>(0) + lines.start(line);
          select_first(x, lines, k, largest, items);
          T* values = call.out<T>(0) + lines.start(line, k);
          int64_t* indices = call.out<int64_t>(1) + lines.start(line, k);
          for (int64_t i = 0; i < k; ++i) {
            values[i * lines.stride] = x[items[i].second * lines.stride];
            indices[i * lines.stride] = items[i].second;
          }
        }
      });
    });
  };
}

Op define_top(const Pack& pack, int since) {
  return pack.op("TopK", since)
      .doc("The greatest or the least K elements along an axis, in order, and their positions.")
      .type("T", numbers)
      .input("X", "T")
      .output("Values", "T")
      .output("Indices", DType::int64)
      .attribute("axis", -1);
}

}  // namespace

TENON_OPS(pack) {
  define_arg(pack, "ArgMax", "The position of the greatest element along an axis, or of a NaN.", true);
  define_arg(pack, "ArgMin", "The position of the least element along an axis, or of a NaN.", false);

  define_top(pack, 1)
      .required<int64_t>("k")
      .expansion([](Rule& r) {
        return emit(2, "TopK", {r.input(0), ints({r.attribute<int64_t>("k")})}, r.attributes({"k"}));
      })
      .example("[3, 7] <k = 2>");
  define_top(pack, 10)
      .traits(trait::widens_ints)
      .input("K", DType::int64)
      .attribute("largest", 1)
      .attribute("sorted", 1)
      .shape(top_shape)
      .gradient([](Gradient& g) {
        const Attributes axis = {{"axis", g.attribute<int64_t>("axis")}};
        const Value indices = g.output(1) ? g.output(1) : emit(2, "TopK", g.inputs(), g.attributes())[1];
        g.set(0, emit("ScatterElements", {zeros_like(g.input(0)), indices, g.output_grad(0)}, axis));
      })
      .kernel(searchable_types, prepare_top)
      .example("[3, 7], [1]{2}");
}

}  // namespace tenon
