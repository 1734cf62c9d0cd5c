// Picking and replacing slices by index.
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/common/rows.hpp"
#include "plugins/common/strided_copy.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

Dims gathered_dims(const Infer& c, TypeView data) {
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), data.rank());
  return data.dims().slice(0, axis).append(c.input(1).dims()).append(data.dims().slice(axis + 1));
}

/// Gather and GatherGrad both index one axis of a table by input 1.
class Lookup {
 public:
  Lookup(const Prepare& p, TypeView table)
      : pairs_(pairs_along(table.shape(), p.attribute<int64_t>("axis"), nullptr, p.input(1).count())),
        positions_(p.scratch<int64_t>(pairs_.count)) {}

  RowPairs operator()(const Call& call) const {
    RowPairs pairs = pairs_;
    pairs.positions = check_indices(call.input(1), pairs_.rows, positions_(call));
    return pairs;
  }

 private:
  RowPairs pairs_;
  Scratch<int64_t> positions_;
};

void gather_gradient(Gradient& g) {
  g.set(0, gather_grad(g.output_grad(0), g.input(1), g.input(0), g.attribute<int64_t>("axis")));
}

Run prepare_gather(Prepare& p) {
  return [lookup = Lookup(p, p.input(0))](Call& call) { gather_rows(lookup(call), call.input(0), call.output(0)); };
}

void infer_gather_grad(Infer& c) {
  c.set(0, c.input(2).dims());
  c.expect(0, "dY", gathered_dims(c, c.input(2)));
}

Values expand_gather_grad(Rule& r) {
  const Value data = r.input(2);
  const int axis = normalize_axis(r.attribute<int64_t>("axis"), data.rank());
  const Value indices = as_vector(r.input(1));
  const Value shape = concat({shape_of(data, 0, axis), shape_of(indices), shape_of(data, axis + 1)});
  const Value zeros = expand(scalar(r.input(0).dtype(), 0), shape_of(data));
  const Value spread = expand(along_axis(indices, data.rank() - 1 - axis), shape);
  return emit("ScatterElements", {zeros, spread, reshape(r.input(0), shape)}, {{"axis", axis}, {"reduction", "add"}});
}

Run prepare_gather_grad(Prepare& p) {
  const Lookup lookup(p, p.output(0));
  const RowScatter scatter(p, Combine::add, p.input(0), p.output(0));
  return [=](Call& call) {
    fill_tensor(call.output(0));
    scatter(call, lookup(call), call.input(0), call.output(0));
  };
}

void infer_tensor_scatter(Infer& c) {
  like_input(c);
  Dims dims = c.input(0).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  require(axis != 0, "axis cannot be the batch's");
  const Dim capacity = std::exchange(dims[axis], Dim());
  c.expect(1, "update", dims);
  c.expect(2, "write_indices", {dims[0]});
  const Dim steps = c.input(1).dim(axis);
  require(!capacity.known() || steps.raw() <= capacity.raw(), "the update has ", steps, " steps, but the cache ",
          capacity);
}

Values expand_tensor_scatter(Rule& r) {
  const Value cache = r.input(0);
  const Value update = r.input(1);
  const int axis = normalize_axis(r.attribute<int64_t>("axis"), cache.rank());
  Value steps = along_axis(iota(axis_size(update, axis)), cache.rank() - 1 - axis);
  const bool circular = r.attribute<std::string_view>("mode") == "circular";
  Value starts = r.input(2);
  if (starts && !circular) {
    const Value limit = axis_size(cache, axis) - axis_size(update, axis) + 1;
    starts = emit("ai.tenon.CheckRange", {starts, limit}, {{"what", "the write index"}});
  }
  if (starts) steps = steps + along_axis(starts, cache.rank() - 1);
  if (circular) steps = emit("Mod", {steps, axis_size(cache, axis)});
  return emit("ScatterElements", {cache, expand(steps, shape_of(update)), update}, {{"axis", axis}});
}

Run prepare_tensor_scatter(Prepare& p) {
  p.may_overwrite(0, 0);
  const bool circular = p.attribute<std::string_view>("mode") == "circular";
  const auto axis = p.attribute<int64_t>("axis");
  const RowPairs sizes = pairs_along(p.input(0).shape(), axis, nullptr, p.input(1).size(axis));
  return [=](Call& call) {
    const TensorView update = call.input(1);
    copy_tensor(call.output(0), call.input(0));
    if (update.count() == 0) return;
    const int64_t row = sizes.width * size_of(update.dtype());
    for (int64_t outer = 0; outer < sizes.outer; ++outer) {
      int64_t start = call.input(2) ? call.in<int64_t>(2)[outer / (sizes.outer / update.size(0))] : 0;
      if (circular) start = (start % sizes.rows + sizes.rows) % sizes.rows;
      require(circular || (start >= 0 && start <= sizes.rows - sizes.count), "writing ", sizes.count, " steps at ",
              start, " is out of range for a cache of ", sizes.rows);
      const int64_t before_wrap = std::min(sizes.count, sizes.rows - start);
      const std::byte* from = update.raw() + outer * sizes.count * row;
      std::byte* to = call.output(0).raw() + outer * sizes.rows * row;
      std::memcpy(to + start * row, from, before_wrap * row);
      std::memcpy(to, from + before_wrap * row, (sizes.count - before_wrap) * row);
    }
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.op("Gather", 1)
      .doc("Takes the slices that the indices name along an axis.")
      .role("lookup")
      .input("data", "T", param::moved)
      .input("indices", index_types)
      .output("output", "T")
      .type("T", any_or_string)
      .attribute("axis", 0)
      .shape([](Infer& c) { c.set(0, gathered_dims(c, c.input(0))); })
      .gradient(gather_gradient)
      .kernel(any_or_string, prepare_gather);

  pack.op("ai.tenon", "GatherGrad", 1)
      .doc("Zeros in the shape of data, plus each slice of dY where Gather would take it from.")
      .input("dY", "T")
      .input("indices", index_types)
      .input("data", any_or_string, param::shape_only)
      .output("dX", "T")
      .type("T", floats)
      .attribute("axis", 0)
      .shape(infer_gather_grad)
      .gradient([](Gradient& g) { g.set(0, gather(g.output_grad(0), g.input(1), g.attribute<int64_t>("axis"))); })
      .expansion(expand_gather_grad)
      .kernel(DType::float32 | DType::float64, prepare_gather_grad);

  pack.op("TensorScatter", 24)
      .doc("Writes each sample's new steps into a cache, from its write index on.")
      .input("past_cache", "T")
      .input("update", "T")
      .input("write_indices", DType::int64, param::optional)
      .output("present_cache", "T")
      .type("T", any_or_string)
      .attribute("axis", -2)
      .choice("mode", {"linear", "circular"})
      .shape(infer_tensor_scatter)
      .expansion(expand_tensor_scatter)
      .kernel(any_or_string, prepare_tensor_scatter);
}

}  // namespace tenon
