// Ops whose output's size depends on the data.
#include <cmath>
#include <numeric>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/rows.hpp"
#include "plugins/tensor/convert.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void infer_non_zero(Infer& c) { c.set(0, {c.input(0).has_rank() ? Dim(c.input(0).rank()) : Dim(), Dim()}); }

Run prepare_non_zero(Prepare& p) {
  const Shape shape = p.input(0).shape();
  const Converter to_flags(p.input(0).dtype(), DType::boolean);
  const auto scratch = p.scratch<bool>(shape.product());
  return [=](Call& call) {
    const bool* flags = scratch(call);
    const int64_t count = shape.product();
    to_flags(call.input(0), scratch(call));
    const int64_t found = std::count(flags, flags + count, true);
    auto* y = call.allocate(0, {shape.size(), found}).data<int64_t>();
    if (shape.empty() || found == 0) return;

    // The last row first holds the flat positions, from which the others are split off.
    int64_t* last = y + (shape.size() - 1) * found;
    for (int64_t i = 0, k = 0; k < found; k += flags[i++] ? 1 : 0) last[k] = i;
    for (int axis = 0; axis + 1 < shape.size(); ++axis) {
      const int64_t stride = shape.product(axis + 1);
      for (int64_t k = 0; k < found; ++k) {
        y[axis * found + k] = last[k] / stride;
        last[k] %= stride;
      }
    }
  };
}

/// The input and the axis that an op with an optional `axis` works along.
std::pair<Value, int64_t> along_axis_or_flat(const Node& node) {
  if (node.has_attribute("axis")) return {node.input(0), node.attribute<int64_t>("axis")};
  return {as_vector(node.input(0)), 0};
}

Values expand_compress(Rule& r) {
  const Value condition = r.input(1);
  if (condition.has_rank())
    require(condition.rank() == 1, "condition has the shape ", condition.dims(), ", not rank 1");
  const auto [x, axis] = along_axis_or_flat(r);
  return gather(x, as_vector(emit("NonZero", {condition})), axis);
}

void infer_unique(Infer& c) {
  for (int i = 1; i < c.output_count(); ++i) c.set(i, {Dim()});
  if (!c.has_attribute("axis")) return c.set(0, {Dim()});
  Dims dims = c.input(0).dims();
  dims[c.attribute<int64_t>("axis")] = Dim();
  c.set(0, dims);
}

// Each value's gradient goes to its first occurrence.
void unique_gradient(Gradient& g) {
  const auto [x, axis] = along_axis_or_flat(g);
  const Value firsts = g.output(1) ? g.output(1) : emit(2, "Unique", g.inputs(), g.attributes())[1];
  g.set(0, reshape(gather_grad(g.output_grad(0), firsts, x, axis), shape_of(g.input(0))));
}

/// For each string, how many are before it in the order of their bytes.
Ints string_ranks(TensorView x) {
  std::vector<std::string_view> sorted(x.count());
  for (int64_t i = 0; i < x.count(); ++i) sorted[i] = x.string(i);
  std::ranges::sort(sorted);
  Ints ranks(x.count());
  for (int64_t i = 0; i < x.count(); ++i) ranks[i] = std::ranges::lower_bound(sorted, x.string(i)) - sorted.begin();
  return ranks;
}

/// Integers that are ordered as the elements are. The two zeros are equal, and so are all NaNs, which come last.
Ints ordering_keys(TensorView x) {
  if (x.dtype() == DType::string) return string_ranks(x);
  if (!floats.contains(x.dtype())) {
    Ints keys = x.ints();
    for (int64_t& key : keys) key ^= x.dtype() == DType::uint64 ? INT64_MIN : 0;
    return keys;
  }
  Ints keys;
  for (const double value : x.to_vector<double>()) {
    const int64_t magnitude = std::isnan(value) ? INT64_MAX : bit_cast<int64_t>(std::fabs(value));
    keys.push_back(value < 0 ? -magnitude : magnitude);
  }
  return keys;
}

/// Equal slices: a run of the sorted order.
struct Group {
  int64_t first_slice;
  int64_t start;
  int64_t count;
};

void run_unique(Call& call) {
  const TensorView x = call.input(0);
  Shape shape = call.has_attribute("axis") ? x.shape() : Shape{x.count()};
  const auto axis = call.attribute_or<int64_t>("axis", 0);
  const RowPairs slices = pairs_along(shape, axis, nullptr, 0);
  const Ints keys = ordering_keys(x);
  const auto compare = [&](int64_t a, int64_t b) {
    for (int64_t outer = 0; outer < slices.outer; ++outer) {
      const int64_t* left = keys.data() + (outer * slices.rows + a) * slices.width;
      const auto [l, r] = std::mismatch(left, left + slices.width, left + (b - a) * slices.width);
      if (l != left + slices.width) return *l < *r ? -1 : 1;
    }
    return 0;
  };
  Ints order(slices.rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return compare(a, b) < 0; });

  std::vector<Group> groups;
  for (int64_t k = 0; k < slices.rows; ++k) {
    if (k == 0 || compare(order[k - 1], order[k]) != 0) groups.push_back({order[k], k, 0});
    ++groups.back().count;
  }
  if (!call.attribute<bool>("sorted")) {
    std::sort(groups.begin(), groups.end(),
              [](const Group& a, const Group& b) { return a.first_slice < b.first_slice; });
  }

  Ints firsts;
  Ints counts;
  Ints inverse(slices.rows);
  for (const Group& group : groups) {
    for (int64_t k = 0; k < group.count; ++k) inverse[order[group.start + k]] = std::ssize(firsts);
    firsts.push_back(group.first_slice);
    counts.push_back(group.count);
  }
  const RowPairs kept = pairs_along(shape, axis, firsts.data(), std::ssize(firsts));
  shape[axis] = kept.count;
  gather_rows(kept, x, call.allocate(0, shape));
  for (const auto& [i, items] : {std::pair(1, &firsts), std::pair(2, &inverse), std::pair(3, &counts)}) {
    if (call.output(i)) std::copy(items->begin(), items->end(), call.allocate(i, {std::ssize(*items)}).data<int64_t>());
  }
}

}  // namespace

TENON_OPS(pack) {
  pack.op("NonZero", 9)
      .doc("The coordinates of the elements that are not zero, one column each.")
      .input("X", "T")
      .output("Y", DType::int64)
      .type("T", any_type)
      .shape(infer_non_zero)
      .kernel(any_type, prepare_non_zero);

  pack.op("Compress", 9)
      .doc("Keeps the slices along an axis, or else the elements, whose condition is true.")
      .input("input", "T")
      .input("condition", DType::boolean)
      .output("output", "T")
      .type("T", any_or_string)
      .optional<int64_t>("axis")
      .expansion(expand_compress);

  pack.op("Unique", 11)
      .doc("The distinct elements or slices, where each first occurs, which one each input is, and their counts.")
      .input("X", "T")
      .output("Y", "T")
      .output("indices", DType::int64, param::optional)
      .output("inverse_indices", DType::int64, param::optional)
      .output("counts", DType::int64, param::optional)
      .type("T", numbers | DType::boolean | DType::string)
      .optional<int64_t>("axis")
      .attribute("sorted", 1)
      .shape(infer_unique)
      .gradient(unique_gradient)
      .kernel(numbers | DType::boolean | DType::string, run_unique)
      .example("[3, 4] -> 4");
}

}  // namespace tenon
