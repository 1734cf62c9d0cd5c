// Graphcore's ops that move windows and packed sequences at offsets that are known only in the run.
#include <numeric>

#include "plugins/common/strided_copy.hpp"
#include "plugins/sparse/scatter.hpp"
#include "plugins/sparse/unchecked.hpp"

namespace tenon {
namespace {

/// A dynamic slice's attributes.
struct Window {
  Window(const AttributeReader& node, int rank)
      : axes(node.attribute<Ints>("axes")), sizes(node.attribute<Ints>(node.has_attribute("size") ? "size" : "sizes")) {
    require(axes.size() == sizes.size(), "axes ", axes, " and sizes ", sizes, " must have the same length");
    for (int64_t& axis : axes) axis = normalize_axis(axis, rank);
    for (const int64_t axis : axes) {
      require(std::count(axes.begin(), axes.end(), axis) == 1, "the axes ", axes, " name an axis twice");
    }
  }

  template <class Size>
  PerAxis<Size> within(const PerAxis<Size>& whole) const {
    PerAxis<Size> part = whole;
    for (size_t k = 0; k < axes.size(); ++k) {
      const Dim size = std::exchange(part[axes[k]], sizes[k]);
      require(sizes[k] >= 0 && (!size.known() || sizes[k] <= size.raw()), "the sizes ", sizes, " on the axes ", axes,
              " do not fit the shape ", whole);
    }
    return part;
  }

  Value shape_within(Value x) const {
    Values parts;
    for (int axis = 0; axis < x.rank(); ++axis) parts.push_back(axis_size(x, axis));
    for (size_t k = 0; k < axes.size(); ++k) parts[axes[k]] = ints({sizes[k]});
    return concat(parts);
  }

  /// Where it starts in x, in bytes.
  int64_t start(TensorView x, TensorView offset) const {
    int64_t offsets[max_rank];
    load_as(offset.dtype(), offset.raw(), offset.count(), offsets);
    const Strides strides = row_major(x.shape());
    int64_t elements = 0;
    for (size_t k = 0; k < axes.size(); ++k) {
      require(offsets[k] >= 0 && offsets[k] <= x.size(axes[k]) - sizes[k], "a window of ", sizes[k], " at the offset ",
              offsets[k], " is out of range for an axis of size ", x.size(axes[k]));
      elements += offsets[k] * strides[axes[k]];
    }
    return elements * size_of(x.dtype());
  }

  Ints axes;
  Ints sizes;
};

/// Checks the offset and input 2, and returns the window's dims.
Dims check_window(const Infer& c) {
  const Window window(c, c.input(0).rank());
  const Dims dims = window.within(c.input(0).dims());
  if (c.input(1).has_shape()) same(c.input(1).count(), std::ssize(window.axes), "the numbers of offsets and axes");
  if (!c.input(2) || !c.input(2).has_rank()) return dims;
  const bool leaves_out_first = c.input(2).rank() < dims.size() && !differs(dims[0], 1);
  c.expect(2, "the slice", leaves_out_first ? dims.slice(1) : dims);
  return dims;
}

void infer_dynamic_slice(Infer& c) {
  const Dims window = check_window(c);
  c.set(0, c.input(2) ? c.input(2).dims() : window);
}

void infer_dynamic_update(Infer& c) {
  like_input(c);
  check_window(c);
}

/// These use the node's offset and attributes.
Value dynamic_slice(const Node& node, Value x, Value like) {
  return emit("ai.graphcore.DynamicSlice", {x, node.input(1), like}, node.attributes());
}

Value dynamic_update(const Node& node, Value x, Value slice) {
  return emit("ai.graphcore.DynamicUpdate", {x, node.input(1), slice}, node.attributes());
}

Value offsets_of(const Node& node) { return as_vector(cast(node.input(1), DType::int64)); }

Values expand_dynamic_slice(Rule& r) {
  const Window window(r, r.input(0).rank());
  const Value starts = offsets_of(r);
  const Value part = emit("Slice", {r.input(0), starts, starts + ints(window.sizes), ints(window.axes)});
  return reshape(part, r.input(2) ? shape_of(r.input(2)) : window.shape_within(r.input(0)));
}

Values expand_dynamic_update(Rule& r) {
  const Value x = r.input(0);
  const Window window(r, x.rank());
  const Value axes = ints(window.axes);
  const Value pads = concat({offsets_of(r), gather(shape_of(x), axes) - ints(window.sizes) - offsets_of(r)});
  const auto in_place = [&](Value part) { return emit("Pad", {part, pads, Value(), axes}); };
  const Value shape = window.shape_within(x);
  return where(in_place(expand(scalar(DType::boolean, 1), shape)), in_place(reshape(r.input(2), shape)), x);
}

void dynamic_update_gradient(Gradient& g) {
  g.set(0, dynamic_update(g, g.output_grad(0), zeros_like(g.input(2))));
  g.set(2, dynamic_slice(g, g.output_grad(0), g.input(2)));
}

Run prepare_dynamic_slice(Prepare& p) {
  const Shape whole = p.input(0).shape();
  const Window window(p, whole.size());
  const Shape box = window.within(whole);
  const StridedCopy copy(p.input(0).dtype(), box, Placement::dense(box), Placement::dense(whole));
  return
      [=](Call& call) { copy(call.output(0).raw(), call.input(0).raw() + window.start(call.input(0), call.input(1))); };
}

Run prepare_dynamic_update(Prepare& p) {
  p.may_overwrite(0, 0);
  const Shape whole = p.input(0).shape();
  const Window window(p, whole.size());
  const Shape box = window.within(whole);
  const StridedCopy copy(p.input(0).dtype(), box, Placement::dense(whole), Placement::dense(box));
  return [=](Call& call) {
    const int64_t start = window.start(call.input(0), call.input(1));
    copy_tensor(call.output(0), call.input(0));
    copy(call.output(0).raw() + start, call.input(2).raw());
  };
}

void run_check_range(Call& call) {
  const auto limit = call.input(1).scalar<int64_t>();
  const int64_t count = call.input(0).count();
  auto* values = call.out<int64_t>(0);
  load_as(call.input(0).dtype(), call.input(0).raw(), count, values);
  const int64_t* bad = std::find_if(values, values + count, [&](int64_t value) { return value < 0 || value >= limit; });
  if (bad != values + count) fail(call.attribute<std::string>("what"), " ", *bad, " is out of range [0, ", limit, ")");
}

void infer_sequence_rows(Infer& c) {
  c.set(0, {c.input(1).has_rank() ? c.input(1).dim(0) : Dim()});
  const Dims sequences = c.dims(2, "N", 1);
  c.expect(3, "source_offset", sequences);
  c.expect(4, "destination_offset", sequences);
}

Values expand_sequence_rows(Rule& r) {
  const Value rows = iota(axis_size(r.input(1), 0));
  const Value steps = rows - along_axis(r.input(4), 1);
  const Value covers = cast(emit("And", {steps >= 0, steps < along_axis(r.input(2), 1)}), DType::int64);
  const Value kept = rows + axis_size(r.input(0), 0);
  return kept + reduce("ReduceSum", covers * (steps + along_axis(r.input(3), 1) - kept), {0});
}

void run_sequence_rows(Call& call) {
  const int64_t sources = call.input(0).size(0);
  const int64_t destinations = call.input(1).size(0);
  auto* rows = call.out<int64_t>(0);
  std::iota(rows, rows + destinations, sources);
  for (int64_t k = 0; k < call.input(2).count(); ++k) {
    const int64_t count = call.in<int64_t>(2)[k];
    const int64_t from = call.in<int64_t>(3)[k];
    const int64_t to = call.in<int64_t>(4)[k];
    if (count == 0) continue;
    for (const auto& [offset, size] : {std::pair(from, sources), std::pair(to, destinations)}) {
      require(count > 0 && offset >= 0 && offset <= size - count, count, " rows from the offset ", offset,
              " are out of range for ", size, " rows");
    }
    for (int64_t i = 0; i < count; ++i) {
      require(rows[to + i] >= sources, "row ", to + i, " is written twice");
      rows[to + i] = from + i;
    }
  }
}

Value copy_sequences(Value source, Value destination, Value counts, Value source_offsets, Value destination_offsets) {
  const Value rows =
      emit("ai.tenon.SequenceRows", {source, destination, cast(counts, DType::int64),
                                     cast(source_offsets, DType::int64), cast(destination_offsets, DType::int64)});
  const Value source_rows = reshape(source, concat({axis_size(source, 0), shape_of(destination, 1)}));
  return gather(concat({source_rows, destination}), rows);
}

Values expand_sequence_slice(Rule& r) {
  const Value destination = r.attribute<bool>("zeroUnused") ? zeros_like(r.input(1)) : r.input(1);
  return copy_sequences(r.input(0), destination, r.input(2), r.input(3), r.input(4));
}

// The sequences are padded, the callback scans their batches, and its results are packed.
Values expand_packed_data_block(Rule& r) {
  const auto longest = r.attribute<Ints>("maxSequenceLengths");
  const auto batch = r.attribute<int64_t>("callbackBatchSize");
  const auto count = static_cast<int>(longest.size());
  require(count > 0 && r.input_count() == 3 * count + 2, count, " maximum lengths need ", 3 * count + 2,
          " inputs, but there are ", r.input_count());
  require(batch > 0, "callbackBatchSize must be positive, but is ", batch);
  const Value sequences = shape_of(r.input(3 * count));
  const auto zero_rows = [](Value like, Value rows, int first_kept) {
    return expand(scalar(like.dtype(), 0), concat({rows, shape_of(like, first_kept)}));
  };

  Values batches;
  for (int k = 0; k < count; ++k) {
    const Value data = r.input(3 * k);
    const Value room = ints({longest[k]});
    const Value lengths = check_range(r.input(3 * k + 2), room + 1, "the length");
    const Value padded =
        copy_sequences(data, zero_rows(data, sequences * room, 1), lengths, r.input(3 * k + 1), iota(sequences) * room);
    batches.push_back(reshape(padded, concat({sequences / ints({batch}), ints({batch}), room, shape_of(data, 1)})));
  }
  const Value results = emit("Scan", batches, {{"body", r.attribute<Body>("callback")}, {"num_scan_inputs", count}});

  const Value room = axis_size(results, 2);
  const Value rows = reshape(results, concat({sequences * room, shape_of(results, 3)}));
  const Value lengths = check_range(r.input(3 * count + 1), room + 1, "the result's length");
  const Value zeros = zero_rows(results, ints({r.attribute<int64_t>("resultSize")}), 3);
  return copy_sequences(rows, zeros, lengths, iota(sequences) * room, r.input(3 * count));
}

Op window_op(const Pack& pack, const char* name, TypeSet types) {
  return pack.op("ai.graphcore", name, 1)
      .input("x", "T")
      .input("offset", integers)
      .output("y", "T")
      .type("T", types)
      .required<Ints>("axes")
      .optional<Ints>("sizes")
      .optional<Ints>("size")
      .attribute("noOverlap", 0);
}

}  // namespace

TENON_OPS(pack) {
  window_op(pack, "DynamicSlice", any_type)
      .doc("The window of x that starts at the offset.")
      .input("like", any_type, param::optional | param::shape_only)
      .shape(infer_dynamic_slice)
      .gradient([](Gradient& g) { g.set(0, dynamic_update(g, zeros_like(g.input(0)), g.output_grad(0))); })
      .expansion(unchecked(expand_dynamic_slice))
      .kernel(any_type, prepare_dynamic_slice)
      .example("[5, 4], [1] in 0..2 <axes = [1], sizes = [2]>");

  window_op(pack, "DynamicUpdate", any_type)
      .doc("x, with the window at the offset replaced.")
      .input("slice", "T")
      .shape(infer_dynamic_update)
      .gradient(dynamic_update_gradient)
      .expansion(unchecked(expand_dynamic_update))
      .kernel(any_type, prepare_dynamic_update)
      .example("[5, 4], [1] in 0..3, [2, 4] <axes = [0], sizes = [2]>");

  window_op(pack, "DynamicAdd", numbers)
      .doc("x, with a slice added to the window at the offset.")
      .input("slice", "T")
      .expansion([](Rule& r) -> Values {
        return dynamic_update(r, r.input(0), dynamic_slice(r, r.input(0), r.input(2)) + r.input(2));
      })
      .example("[5, 4], [1] in 0..3, [2, 4] <axes = [0], sizes = [2]>");

  window_op(pack, "DynamicZero", numbers | DType::boolean)
      .doc("x, with the window at the offset zeroed.")
      .expansion([](Rule& r) -> Values {
        return dynamic_update(r, r.input(0), zeros_like(dynamic_slice(r, r.input(0), Value())));
      })
      .example("[5, 4], [1] in 0..3 <axes = [0], sizes = [2]>");

  pack.op("ai.graphcore", "SequenceSlice", 1)
      .doc("Copies runs of N rows from the source into the destination.")
      .input("source", "T")
      .input("destination", "T")
      .input("N", integers)
      .input("source_offset", integers)
      .input("destination_offset", integers)
      .output("y", "T")
      .type("T", numbers | DType::boolean)
      .attribute("zeroUnused", 0)
      .expansion(expand_sequence_slice);

  pack.op("ai.tenon", "SequenceRows", 1)
      .doc("For each row of a SequenceSlice, where it is among the source's rows and then the destination's.")
      .input("source", "T", param::shape_only)
      .input("destination", "T", param::shape_only)
      .input("N", DType::int64)
      .input("source_offset", DType::int64)
      .input("destination_offset", DType::int64)
      .output("rows", DType::int64)
      .type("T", any_type)
      .shape(infer_sequence_rows)
      .expansion(unchecked(expand_sequence_rows))
      .kernel(any_type, run_sequence_rows);

  pack.op("ai.graphcore", "PackedDataBlock", 1)
      .doc("Runs a callback on padded batches of packed sequences, and packs its results.")
      .input("inputs", numbers | DType::boolean, param::variadic)
      .output("y", numbers | DType::boolean)
      .required<Ints>("maxSequenceLengths")
      .required<int64_t>("resultSize")
      .required<int64_t>("callbackBatchSize")
      .required<Body>("callback")
      .expansion(expand_packed_data_block)
      .example(
          "[5, 3], uint32[2]{0, 2}, uint32[2]{2, 3}, uint32[2]{0, 2}, uint32[2]{2, 3} "
          "<maxSequenceLengths = [3], resultSize = 5, callbackBatchSize = 1, "
          "callback = b (float[1, 3, 3] x) => (float[1, 3, 3] y) { y = Sin(x) }>");

  pack.op("ai.tenon", "CheckRange", 1)
      .doc("The values as int64; one outside [0, limit) is an error.")
      .input("values", "T")
      .input("limit", DType::int64)
      .output("checked", DType::int64)
      .type("T", integers)
      .attribute("what", "the value")
      .shape(like_input)
      .expansion([](Rule& r) -> Values { return cast(r.input(0), DType::int64); })
      .kernel(integers, run_check_range);
}

}  // namespace tenon
