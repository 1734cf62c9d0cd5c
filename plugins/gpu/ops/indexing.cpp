// Gathers and scatters. Each describes its indices as a Lookup, and so all share the same kernels.
#include <bit>

#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// The indices are input 1 of every op here.
Lookup make_lookup(const Prepare& p, const Layout& places, const Shape& sizes, const Strides& strides, int64_t outer,
                   int64_t rows, int64_t width) {
  Lookup lookup{places,        {.rank = sizes.size()}, static_cast<int>(p.input(1).dtype()),
                narrow(outer), narrow(rows),           narrow(width)};
  std::transform(sizes.begin(), sizes.end(), lookup.tuple.size, narrow);
  std::transform(strides.begin(), strides.end(), lookup.tuple.stride[0], narrow);
  return lookup;
}

/// As in Gather: each index names a slice along the axis.
Lookup by_slices(const Prepare& p, const Shape& table) {
  const Lines lines(table, p.attribute_or<int64_t>("axis", 0));
  const Layout places = make_layout({p.input(1).count()}, {{1}, {0}});
  return make_lookup(p, places, {lines.size}, {1}, lines.outer, lines.size, lines.inner);
}

/// As in GatherElements, with indices that broadcast to the list. Trailing axes along which they stay make a row.
Lookup by_elements(const Prepare& p, Shape table, Shape list) {
  const int axis = normalize_axis(p.attribute<int64_t>("axis"), table.size());
  Strides indices = broadcast_strides(p.input(1).shape(), list);
  int64_t width = 1;
  while (list.size() > axis + 1 && indices[-1] == 0 && list[-1] == table[-1]) {
    width *= list[-1];
    for (Shape* each : {&list, &table, &indices}) each->erase(-1);
  }
  Strides rows = row_major(table);
  const int64_t stride = std::exchange(rows[axis], 0);
  return make_lookup(p, make_layout(list, {indices, rows}), {table[axis]}, {stride}, 1, table.product(), width);
}

/// As in GatherND: the last axis of the indices holds tuples.
Lookup by_tuples(const Prepare& p, const Shape& table) {
  const Shape indices = p.input(1).shape();
  const int batch = p.attribute_or("batch_dims", 0);
  const int last = batch + static_cast<int>(indices[-1]);
  const Shape sizes = table.slice(batch, last);
  const int64_t tuples = indices.product(batch, indices.size() - 1);
  const Layout places =
      make_layout({indices.product(0, batch), tuples}, {{tuples * sizes.size(), sizes.size()}, {sizes.product(), 0}});
  return make_lookup(p, places, sizes, row_major(sizes), 1, table.product(0, last), table.product(last));
}

Run gather(Prepare& p, const Lookup& lookup) {
  return [lookup, kernel = Kernel(p, "gather", DType::int64)](Call& call) {
    const TensorView list = call.output(0);
    kernel.items(list.count(), {list.count(), lookup, size_of(list.dtype()), call.input(0), call.input(1), list});
  };
}

/// Orders the rows of a list by where they go.
class SortedKeys {
 public:
  SortedKeys(const Prepare& p, const Lookup& lookup)
      : lookup_(lookup),
        count_(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(lookup.places.count, near))))),
        keys_(p, DType::int64, count_),
        make_(p, "make_keys", DType::int64),
        sort_near_(p, "sort_near", DType::int64),
        sort_far_(p, "sort_far", DType::int64) {}

  Array operator()(const Call& call) const {
    const Array keys = keys_(call);
    make_.items(count_, {lookup_, call.input(1), keys});
    sort_near_.items(count_ / 2, {2, near, keys});
    for (int64_t run = 2 * near; run <= count_; run *= 2) {
      for (int64_t gap = run / 2; gap >= near; gap /= 2) sort_far_.items(count_ / 2, {run, gap, keys});
      sort_near_.items(count_ / 2, {run, run, keys});
    }
    return keys;
  }

 private:
  static constexpr int near = 2 * GROUP;  // keys that one group sorts

  Lookup lookup_;
  int64_t count_;
  Workspace keys_;
  Kernel make_, sort_near_, sort_far_;
};

/// Combines, in parallel, the long runs of sorted rows that share a destination.
class Blocks {
 public:
  Blocks(const Prepare& p, const Lookup& lookup, int how, DType dtype)
      : lookup_(lookup),
        how_(how),
        rows_(how == combine_replace ? 0 : lookup.places.count),
        blocks_(p, dtype, elements(BLOCK_PARTS)),
        kernel_(p, "combine_blocks", dtype) {}

  Array operator()(const Call& call, Array keys, Array list) const {
    for (int64_t span = BLOCK_PARTS; span <= rows_; span *= BLOCK_PARTS) {
      kernel_.items(elements(span), {elements(span), lookup_, how_, span, keys, list, blocks_(call)});
    }
    return blocks_(call);
  }

 private:
  int64_t elements(int64_t span) const { return lookup_.outer * (rows_ / span) * lookup_.width; }

  Lookup lookup_;
  int how_;
  int64_t rows_;
  Workspace blocks_;
  Kernel kernel_;
};

/// Combines the list, input `list`, into output 0.
Run scatter(const Prepare& p, const Lookup& lookup, int list, int how) {
  const DType dtype = p.output(0).dtype();
  const DType computed = how == combine_replace ? DType::int64 : dtype;
  const Kernel kernel(p, "scatter", computed);
  return [=, sort = SortedKeys(p, lookup), blocks = Blocks(p, lookup, how, computed)](Call& call) {
    const TensorView rows = call.input(list);
    const Array keys = sort(call);
    kernel.items(rows.count(),
                 {rows.count(), lookup, how, size_of(dtype), keys, rows, blocks(call, keys, rows), call.output(0)});
  };
}

int reduction_of(const AttributeReader& node) {
  const auto name = node.attribute<std::string_view>("reduction");
  if (name == "none") return combine_replace;
  return name == "add" ? combine_add : name == "mul" ? combine_multiply : name == "min" ? combine_min : combine_max;
}

bool can_combine(const Node& node) {
  return reduction_of(node) == combine_replace || computed_types.contains(node.input(0).dtype());
}

Run scatter_updates(Prepare& p, const Lookup& lookup) {
  p.may_overwrite(0, 0);
  return [combine = scatter(p, lookup, 2, reduction_of(p))](Call& call) {
    updated_in_place(call, 0, 0);
    combine(call);
  };
}

Run prepare_gather_gradient(Prepare& p) {
  const BoxCopy clear(p, p.output(0).count());
  return [clear, add = scatter(p, by_slices(p, p.output(0).shape()), 0, combine_add)](Call& call) {
    clear(call.output(0));
    add(call);
  };
}

Run prepare_merge_rows(Prepare& p) {
  const Lookup lookup = by_slices(p, p.input(2).shape());
  const Kernel kernel(p, "merge_rows", p.input(0).dtype());
  return [=, sort = SortedKeys(p, lookup), blocks = Blocks(p, lookup, combine_add, p.input(0).dtype())](Call& call) {
    const TensorView rows = call.input(0);
    const Array keys = sort(call);
    kernel.items(rows.count(),
                 {rows.count(), lookup, keys, rows, blocks(call, keys, rows), call.output(0), call.output(1)});
  };
}

Run prepare_check_range(Prepare& p) {
  const int subject = as_stream(p.stream()).subject(p.attribute<std::string>("what"));
  return [subject, kernel = Kernel(p, "check_range", DType::int64)](Call& call) {
    const TensorView values = call.input(0);
    kernel.items(values.count(), {values.count(), subject, values.dtype(), values, call.input(1), call.output(0)});
  };
}

}  // namespace

TENON_OPS(pack) {
  const auto gather_elements = [](Prepare& p) {
    return gather(p, by_elements(p, p.input(0).shape(), p.output(0).shape()));
  };
  const auto scatter_elements = [](Prepare& p) {
    return scatter_updates(p, by_elements(p, p.input(0).shape(), p.input(2).shape()));
  };
  const auto scatter_tuples = [](Prepare& p) { return scatter_updates(p, by_tuples(p, p.input(0).shape())); };
  add_kernel(pack, "Gather", any_type, [](Prepare& p) { return gather(p, by_slices(p, p.input(0).shape())); });
  add_kernel(pack, "GatherND", any_type, [](Prepare& p) { return gather(p, by_tuples(p, p.input(0).shape())); });
  add_kernel(pack, "GatherElements", any_type, gather_elements);
  add_kernel(pack, "ai.tenon.GatherBroadcast", any_type, gather_elements, {2});
  add_kernel(pack, "ScatterElements", any_type, scatter_elements, {}, can_combine);
  add_kernel(pack, "ai.tenon.ScatterBroadcast", any_type, scatter_elements, {}, can_combine);
  add_kernel(pack, "ScatterND", any_type, scatter_tuples, {}, can_combine);
  add_kernel(pack, "ai.tenon.CheckRange", integers, prepare_check_range);
  add_kernel(pack, "ai.tenon.GatherGrad", reals, prepare_gather_gradient);
  add_kernel(pack, "ai.tenon.MergeRows", reals, prepare_merge_rows);
}

}  // namespace tenon::gpu
