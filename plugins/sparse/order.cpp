// Sorting, and searching what is sorted.
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/sparse/unchecked.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// Fewer searches are done faster than another thread starts.
constexpr int64_t thread_searches = 2048;

void infer_bucketize(Infer& c) {
  c.dims(1, "boundaries", 1);
  like_input(c);
}

Values expand_bucketize(Rule& r) {
  const Value x = unsqueeze(r.input(0), {-1});
  const Value passed = emit("Not", {r.attribute<bool>("right") ? x < r.input(1) : x <= r.input(1)});  // by NaN too
  return reduce("ReduceSum", cast(passed, DType::int32), {-1});
}

template <class T>
void run_bucketize(Call& call) {
  const T* x = call.in<T>(0);
  const T* boundaries = call.in<T>(1);
  const int64_t count = call.input(1).count();
  const bool right = call.attribute<bool>("right");
  auto* y = call.out<int32_t>(0);
  require(std::is_sorted(boundaries, boundaries + count), "the boundaries do not ascend");
  parallel_for(call.input(0).count(), thread_searches, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // A binary search whose only branch is the loop's, which is the same for every element.
      int64_t passed = 0;
      for (int64_t left = count; left > 0; left /= 2) {
        const T boundary = boundaries[passed + (left - 1) / 2];
        passed += (left + 1) / 2 * !(right ? x[i] < boundary : x[i] <= boundary);  // NaN passes all
      }
      y[i] = static_cast<int32_t>(passed);
    }
  });
}

// TopK puts equal values in their original order, so every sort is stable.
Values expand_sort(Rule& r) {
  const auto axis = r.attribute<int64_t>("axis");
  const Values sorted = emit(2, "TopK", {r.input(0), axis_size(r.input(0), axis)},
                             {{"axis", axis}, {"largest", r.attribute<bool>("descending")}});
  return {sorted[0], cast(sorted[1], DType::int32)};
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.graphcore", "Bucketize", 1)
      .doc("How many of the ascending boundaries are below each element, or with `right` not above it.")
      .input("x", "T")
      .input("boundaries", "T", param::setting)
      .output("y", DType::int32)
      .type("T", numbers)
      .traits(trait::widens_ints)
      .attribute("right", 0)
      .shape(infer_bucketize)
      .expansion(unchecked(expand_bucketize, DType::float32 | DType::float64 | DType::int64))
      .kernel<float, double, int64_t>([](Call& call, auto zero) { run_bucketize<decltype(zero)>(call); })
      .example("[3, 7], [3]{-0.5, 0, 0.5}");

  pack.op("ai.graphcore", "Sort", 1)
      .doc("Sorts along an axis, and gives each value's original position.")
      .input("x", "T")
      .output("values", "T")
      .output("indices", DType::int32, param::optional)
      .type("T", numbers)
      .attribute("axis", -1)
      .attribute("descending", 0)
      .attribute("stable", 0)
      .expansion(expand_sort);
}

}  // namespace tenon
