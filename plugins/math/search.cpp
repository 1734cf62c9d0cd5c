// Finding the least and the greatest elements along an axis.
#include <algorithm>
#include <bit>
#include <limits>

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

/// The position of the first NaN, or else of the first extreme.
template <class T>
int64_t find_extreme(const T* x, int64_t length, int64_t stride, bool greatest) {
  T best = x[0];
  int64_t found = 0;
  for (int64_t i = 1; i < length && best == best; ++i) {
    const T item = x[i * stride];
    if (greatest ? item <= best : item >= best) continue;
    best = item;
    found = i;
  }
  return found;
}

Run prepare_arg(Prepare& p, bool greatest) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  return [lines, greatest, backwards = p.attribute<bool>("select_last_index")](Call& call) {
    const int64_t first = backwards ? lines.length - 1 : 0;
    const int64_t step = backwards ? -1 : 1;
    int64_t* y = call.out<int64_t>(0);
    parallel_for(lines.count(), lines.grain(1), [&](int64_t begin, int64_t end) {
      dispatch<float, double, int64_t, uint64_t>(call.input(0).dtype(), [&]<class T>(T) {
        const T* x = call.in<T>(0) + first * lines.stride;
        for (int64_t line = begin; line < end; ++line) {
          y[line] = first + step * find_extreme(x + lines.start(line), lines.length, step * lines.stride, greatest);
        }
      });
    });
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
    if (x != x) return std::numeric_limits<uint64_t>::max();
    return x < 0 ? ~std::bit_cast<uint64_t>(double{x}) : std::bit_cast<uint64_t>(double{x}) | sign;
  } else {
    return std::is_signed_v<T> ? x ^ sign : x;
  }
}

/// A key and its position, so that ties go to the lower one.
using Candidate = std::pair<uint64_t, int64_t>;

void sort_first(Candidate* items, int64_t k, int64_t count) {
  // A heap that is a small part of the whole turns most items away with one comparison.
  if (k < count / 16) return std::partial_sort(items, items + k, items + count);
  std::nth_element(items, items + k, items + count);
  std::sort(items, items + k);
}

Run prepare_top(Prepare& p) {
  const Lines lines(p.input(0).shape(), p.attribute<int64_t>("axis"));
  const auto k = p.value(1).scalar<int64_t>();
  const uint64_t flip = p.attribute<bool>("largest") ? ~uint64_t{0} : 0;
  const auto candidates = p.scratch<Candidate>(lines.length * thread_count());
  return [=](Call& call) {
    parallel_for(lines.count(), lines.grain(8), [&](int64_t begin, int64_t end, int thread) {
      Candidate* items = candidates(call) + thread * lines.length;
      dispatch<float, double, int64_t, uint64_t>(call.input(0).dtype(), [&]<class T>(T) {
        for (int64_t line = begin; line < end; ++line) {
          const T* x = call.in<T>(0) + lines.start(line);
          for (int64_t i = 0; i < lines.length; ++i) items[i] = {sort_key(x[i * lines.stride]) ^ flip, i};
          sort_first(items, k, lines.length);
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

  define_top(pack, 1).required<int64_t>("k").expansion([](Rule& r) {
    return emit(2, "TopK", {r.input(0), ints({r.attribute<int64_t>("k")})}, r.attributes({"k"}));
  });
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
      .kernel(searchable_types, prepare_top);
}

}  // namespace tenon
