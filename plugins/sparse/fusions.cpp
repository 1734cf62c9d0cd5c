// Finds gathers that feed sums, and gives them to the ops of edges.cpp. A gather's gradient is a scatter and the
// reverse, so the same patterns fuse the backward pass.
#include "plugins/sparse/scatter.hpp"

namespace tenon {
namespace {

/// The Gather of rows of floats that computes `value`, or false.
Node row_gather(Value value) {
  const Node node = value.producer("Gather");
  if (!node || value.dtype() != DType::float32 || !node.input(0).has_rank() || !node.input(1).has_rank()) return Node();
  return normalize_axis(node.attribute<int64_t>("axis"), node.input(0).rank()) == 0 ? node : Node();
}

/// Whether it has that rank, and the size 1 on every axis but the first.
bool is_column(Value value, int rank) {
  return value.has_rank() && value.rank() == rank && value.dims().product(1) == 1;
}

bool is_zeros(Value value) {
  if (const Node node = value.producer("Expand")) return is_zeros(node.input(0));
  const TensorView data = value.constant();
  return data && std::all_of(data.raw(), data.raw() + data.bytes(), [](std::byte bits) { return bits == std::byte{}; });
}

/// A row for each edge: weights[e] * x[sources[e]].
struct Messages {
  static std::optional<Messages> find(Value list) {
    if (const Node node = row_gather(list); node && node.input(1).rank() == 1)
      return Messages{node.input(0), node.input(1)};
    const Node product = list.producer("Mul");
    if (!product || !list.used_once()) return std::nullopt;
    for (const int side : {0, 1}) {
      const Node node = row_gather(product.input(side));
      const Value weights = product.input(1 - side);
      if (!node || node.input(1).rank() != 1 || !is_column(weights, node.input(0).rank())) continue;
      const Value sources = expand(node.input(1), axis_size(weights, 0));
      return Messages{node.input(0), sources, expand(as_vector(weights), shape_of(sources))};
    }
    return std::nullopt;
  }

  Value x;
  Value sources;
  Value weights;  // may be absent
};

/// Sums row e of `list` into row targets[e] of `rows` rows of zeros; false if the list holds no Messages. With
/// `broadcasts`, one target may stand for all.
Value edge_sum(const Rule& r, Value list, Value targets, Value rows, bool broadcasts) {
  const std::optional<Messages> messages = r.device() == "cpu" ? Messages::find(list) : std::nullopt;
  if (!messages) return {};
  const Value edges = shape_of(messages->sources);
  const Value listed = as_vector(cast(targets, DType::int64));
  const Values sorted =
      emit(2, "ai.tenon.SortEdges", {reshape(broadcasts ? expand(listed, edges) : listed, edges), rows});
  const Value sources = gather(cast(messages->sources, DType::int64), sorted[1]);
  const Value weights = messages->weights ? gather(messages->weights, sorted[1]) : Value();
  return emit("ai.tenon.EdgeSum", {messages->x, sorted[0], sources, weights});
}

Value add_to(Value table, Value sum) { return is_zeros(table) ? sum : table + sum; }

/// For scatters whose list may be narrower than their table. It declines unless the widths are surely equal.
Values add_to_whole_rows(Value table, Value sum) {
  if (!sum || !table.has_rank() || table.dims().slice(1) != sum.dims().slice(1)) return {};
  return add_to(table, sum);
}

bool on_first_axis(const Node& node, Value x) {
  return x.has_rank() && normalize_axis(node.attribute<int64_t>("axis"), x.rank()) == 0;
}

// Where sizes are not provably equal, the gradient of a product passes a SumLike, which commutes with the scatter.
Values fuse_gather_grad(Rule& r) {
  const Value table = r.input(2);
  if (!on_first_axis(r, table) || !is_column(r.input(1), 1)) return {};
  const Node summed = r.input(0).used_once() ? r.input(0).producer("ai.tenon.SumLike") : Node();
  const Value list = summed ? summed.input(0) : r.input(0);
  if (!list.has_rank() || list.rank() != table.rank()) return {};
  const Value sum = edge_sum(r, list, r.input(1), axis_size(table, 0), static_cast<bool>(summed));
  if (!sum) return {};
  return sum_like(sum, table);
}

Values fuse_scatter_broadcast(Rule& r) {
  const Value table = r.input(0);
  if (reduction_of(r) != Combine::add || !on_first_axis(r, table) || !is_column(r.input(1), table.rank())) return {};
  return add_to_whole_rows(table, edge_sum(r, r.input(2), r.input(1), axis_size(table, 0), true));
}

Values fuse_scatter_nd(Rule& r) {
  const Value table = r.input(0);
  if (reduction_of(r) != Combine::add || !is_column(r.input(1), 2)) return {};
  const Value sum = edge_sum(r, r.input(2), r.input(1), axis_size(table, 0), false);
  if (!sum) return {};
  return add_to(table, reshape(sum, shape_of(table)));
}

Values fuse_scatter_reduce(Rule& r) {
  const Value list = r.input(0);
  const Value indices = r.input(1);
  if (reduction_of(r) != Combine::add || !on_first_axis(r, list)) return {};
  if (!is_column(indices, 1) && !is_column(indices, list.rank())) return {};
  const Value rows = ints({r.attribute<int64_t>("axis_size")});
  const Value sum = edge_sum(r, list, check_range(indices, rows, "the index"), rows, false);
  return r.input(2) ? add_to_whole_rows(r.input(2), sum) : sum;
}

/// Whether a reduction is over just this axis.
bool reduces_only(const Node& node, int axis) {
  const TensorView axes = node.input(1).constant();
  return axes && axes.count() == 1 && normalize_axis(axes.scalar<int64_t>(), node.input(0).rank()) == axis;
}

/// The sum or mean of the embeddings that the last axis of the indices names.
Values fuse_bags(Rule& r) {
  const Node lookup = row_gather(r.input(0));
  if (!lookup || r.device() != "cpu" || !r.input(0).used_once()) return {};
  const Value table = lookup.input(0);
  const Value indices = lookup.input(1);
  if (!reduces_only(r, indices.rank() - 1)) return {};
  const Value bag_size = axis_size(indices, -1);
  const Value bags = emit("Flatten", {cast(indices, DType::int64)}, {{"axis", -1}});
  const Value sums = emit("ai.tenon.EdgeSum", {table, (iota(axis_size(bags, 0)) + 1) * bag_size, as_vector(bags)});
  const Value kept = r.attribute<bool>("keepdims") ? ints({1}) : ints({});
  const Value result = reshape(sums, concat({shape_of(indices, 0, -1), kept, shape_of(table, 1)}));
  return r.is("ReduceMean") ? result / cast(as_scalar(bag_size), DType::float32) : result;
}

/// The row sums of `products`, if it multiplies two gathers of rows; otherwise false.
Value edge_dots(const Rule& r, Value products) {
  const Node product = products.producer("Mul");
  if (!product || r.device() != "cpu" || !products.used_once()) return {};
  const Node a = row_gather(product.input(0));
  const Node b = row_gather(product.input(1));
  const auto is_matrix_by_vector = [](const Node& node) {
    return node && node.input(0).rank() == 2 && node.input(1).rank() == 1;
  };
  if (!is_matrix_by_vector(a) || !is_matrix_by_vector(b)) return {};

  // The product may broadcast either axis. These Expands are views unless it does.
  const auto as_wide_as = [](Value table, Value other) { return expand(table, axis_size(other, 1)); };
  const Value a_rows = expand(a.input(1), shape_of(b.input(1)));
  return emit("ai.tenon.EdgeDot", {as_wide_as(a.input(0), b.input(0)), as_wide_as(b.input(0), a.input(0)), a_rows,
                                   expand(b.input(1), shape_of(a_rows))});
}

Values fuse_edge_scores(Rule& r) {
  const Value dots = r.input(0).has_rank() && reduces_only(r, 1) ? edge_dots(r, r.input(0)) : Value();
  if (!dots) return {};
  return along_axis(dots, r.attribute<bool>("keepdims") ? 1 : 0);
}

/// The gradient of the edges' weights.
Values fuse_weight_gradient(Rule& r) {
  const Value dots = is_column(r.input(1), 2) ? edge_dots(r, r.input(0)) : Value();
  if (!dots) return {};
  return sum_like(along_axis(dots, 1), r.input(1));
}

}  // namespace

TENON_OPS(pack) {
  const char* over_edges = "sum over edges";
  pack.rewrite(over_edges, "ai.tenon.GatherGrad", Stage::fuse, fuse_gather_grad);
  pack.rewrite(over_edges, "ai.tenon.ScatterBroadcast", Stage::fuse, fuse_scatter_broadcast);
  pack.rewrite(over_edges, "ScatterND", Stage::fuse, fuse_scatter_nd);
  pack.rewrite(over_edges, "ai.graphcore.ScatterReduce", Stage::fuse, fuse_scatter_reduce);
  pack.rewrite("sum bags of embeddings", "ReduceSum", Stage::fuse, fuse_bags);
  pack.rewrite("average bags of embeddings", "ReduceMean", Stage::fuse, fuse_bags);
  pack.rewrite("dot products over edges", "ReduceSum", Stage::fuse, fuse_edge_scores);
  pack.rewrite("dot products over edges", "ai.tenon.SumLike", Stage::fuse, fuse_weight_gradient);
}

}  // namespace tenon
