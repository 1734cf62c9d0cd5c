#include "plugins/sparse/scatter.hpp"

#include <cctype>

namespace tenon {
namespace {

/// Fewer positions are computed faster than another thread starts.
constexpr int64_t thread_positions = 16384;

// Each factor gets the product of the others. A lone zero among them stays a factor, for the sake of second
// derivatives.
void product_gradient(Gradient& g, const Scatter& node) {
  const Value dy = g.output_grad(0);
  const Value list = g.input(node.list_input);
  const Value ones = full_like(dy, 1);
  const Value table = g.input(node.table_input) ? g.input(node.table_input) : ones;
  g.set(node.table_input, dy * node.scatter(ones, list, Combine::multiply));

  const auto sum_of_others = [&](Value terms) {
    return node.gather(node.scatter(zeros_like(dy), terms, Combine::add)) - terms;
  };
  const Value is_zero = equal(list, scalar(list.dtype(), 0));
  const Value nonzero = where(is_zero, 1, list);
  const Value others = node.gather(dy * node.scatter(table, nonzero, Combine::multiply)) / nonzero;
  const Value other_zeros = sum_of_others(cast(is_zero, list.dtype()));
  const Value with_zeros = where(other_zeros > 1, 0, others * sum_of_others(where(is_zero, list, 0)));
  g.set(node.list_input, where(other_zeros > 0, with_zeros, others));
}

void extreme_gradient(Gradient& g, const Scatter& node) {
  const Value y = g.output(0);
  const Value list_wins = equal(g.input(node.list_input), node.gather(y));
  Value share = g.output_grad(0);
  if (const Value table = g.input(node.table_input)) {
    const Value table_wins = equal(table, y);
    if (node.splits_ties)
      share = share / node.scatter(cast(table_wins, y.dtype()), cast(list_wins, y.dtype()), Combine::add);
    g.set(node.table_input, where(table_wins, share, 0.0));
  }
  g.set(node.list_input, where(list_wins, node.gather(share), 0.0));
}

}  // namespace

Combine reduction_of(const AttributeReader& node) {
  const auto given = node.attribute<std::string>("reduction");
  std::string name = given;
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (name == "sum") return Combine::add;
  for (const Combine combine : {Combine::replace, Combine::add, Combine::multiply, Combine::max, Combine::min}) {
    if (name == reduction_name(combine)) return combine;
  }
  fail("reduction is '", given, "', but sum, max, min, mul or none is expected");
}

const char* reduction_name(Combine combine) {
  constexpr const char* names[] = {"none", "add", "mul", "max", "min"};
  return names[static_cast<int>(combine)];
}

ElementPairs::ElementPairs(const Prepare& p, const Shape& indices, const Shape& list, const Shape& table, int axis)
    : axis_size_(table[axis]), checked_(p.scratch<int64_t>(indices.product())) {
  const auto is_whole = [&](int k) { return indices[k] == 1 && list[k] == table[k]; };
  int first = 0;
  int last = list.size();
  while (first < axis && is_whole(first)) ++first;
  while (last - 1 > axis && is_whole(last - 1)) --last;
  pairs_ = {nullptr, list.product(first, last), table.product(first, last), list.product(last), list.product(0, first)};
  if (last - first == 1 && indices[axis] == list[axis]) return;

  const Shape entries = list.slice(first, last);
  Strides row_strides = row_major(table.slice(first, last));
  axis_stride_ = std::exchange(row_strides[axis - first], 0);
  walk_.emplace(entries, std::array{broadcast_strides(indices.slice(first, last), entries), row_strides});
  positions_ = p.scratch<int64_t>(pairs_.count);
}

RowPairs ElementPairs::operator()(const Call& call, TensorView indices, Negative negative) const {
  const int64_t* checked = check_indices(indices, axis_size_, checked_(call), negative);
  RowPairs pairs = pairs_;
  pairs.positions = walk_ ? positions_(call) : checked;
  if (!walk_) return pairs;
  parallel_for(pairs.count, thread_positions, [&](int64_t begin, int64_t end) {
    int64_t* position = positions_(call) + begin;
    const int64_t index_step = walk_->inner_stride(0);
    const int64_t row_step = walk_->inner_stride(1);
    const int64_t stride = axis_stride_;
    walk_->runs(begin, end, [&](Walk<2>::Offsets at, int64_t length) {
      for (int64_t i = 0; i < length; ++i)
        *position++ = at[1] + i * row_step + checked[at[0] + i * index_step] * stride;
    });
  });
  return pairs;
}

void check_element_shapes(const Dims& indices, const Dims& list, const Dims& table, int axis) {
  require(indices.size() == table.size() && list.size() == table.size(), "the indices ", indices,
          " must have the rank of the data ", table);
  for (int k = 0; k < table.size(); ++k) {
    require(!differs(indices[k], 1) || !differs(indices[k], list[k]), "the indices ", indices, " do not match ", list);
    require(k == axis || !table[k].known() || list[k].raw() <= table[k].raw(), "the shape ", list, " exceeds ", table,
            " on axis ", k);
  }
}

Value gather_broadcast(Value table, Value indices, Value list_shape, int64_t axis) {
  const Value list = emit("ai.tenon.GatherBroadcast", {table, indices, list_shape}, {{"axis", axis}});
  if (!table.has_rank() || !indices.has_rank() || !list.has_rank()) return list;

  // A vector of indices that takes whole slices makes a plain Gather, which other rewrites know.
  const int at = normalize_axis(axis, table.rank());
  for (int k = 0; k < table.rank(); ++k) {
    if (k != at && !(indices.dim(k) == 1 && table.dim(k) == list.dim(k))) return list;
  }
  return gather(table, expand(as_vector(indices), slice(list_shape, 0, at, at + 1)), at);
}

Value scatter_broadcast(Value table, Value indices, Value list, int64_t axis, Combine combine) {
  return emit("ai.tenon.ScatterBroadcast", {table, indices, list},
              {{"axis", axis}, {"reduction", reduction_name(combine)}});
}

void scatter_gradient(Gradient& g, const Scatter& node) {
  const Combine combine = reduction_of(g);
  if (combine == Combine::multiply) return product_gradient(g, node);
  if (combine == Combine::max || combine == Combine::min) return extreme_gradient(g, node);
  const Value dy = g.output_grad(0);
  g.set(node.list_input, node.gather(dy));
  g.set(node.table_input,
        combine == Combine::add ? dy : node.scatter(dy, zeros_like(g.input(node.list_input)), combine));
}

Values widen_for_combining(Rule& r) {
  const DType dtype = r.input(0).dtype();
  if (combinable_types.contains(dtype) || reduction_of(r) == Combine::replace) return {};
  require(dtype != DType::string, "strings can be replaced, but not combined");
  const DType wide = (floats | small_floats).contains(dtype) ? DType::float32 : DType::int64;
  const Values inputs = {cast(r.input(0), wide), r.input(1), r.input(2) ? cast(r.input(2), wide) : Value()};
  return cast(emit(r.domain().empty() ? text(r.op_type()) : text(r.domain(), ".", r.op_type()), inputs, r.attributes()),
              dtype);
}

}  // namespace tenon
