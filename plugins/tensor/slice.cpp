// Cutting tensors apart and joining them.
#include <numeric>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/tensor/movement.hpp"

namespace tenon {
namespace {

/// The positions start, start + step, ... that a slice takes from an axis.
struct Steps {
  Steps(int64_t size, int64_t first, int64_t end, int64_t given_step) {
    require(given_step != 0, "a step is 0");
    step = std::clamp(given_step, -size - 1, size + 1);
    const int64_t last = step > 0 ? size : size - 1;
    start = std::min(std::max<int64_t>(first < 0 ? first + size : first, 0), last);
    end = std::min(std::max<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1), last);
    count = std::max<int64_t>(step > 0 ? ceil_div(end - start, step) : ceil_div(start - end, -step), 0);
  }

  int64_t start;
  int64_t step;
  int64_t count;
};

/// A slice as a box of its data. Slice and SliceGrad both have the data, starts, ends, axes and steps as inputs 0 to 4.
struct Window {
  explicit Window(const Signature& node) : box(node.input(0).shape()), placement(Placement::dense(box)) {
    const Ints starts = node.value(1).ints();
    const Ints ends = node.value(2).ints();
    const Ints axes = chosen_axes(node, 3, node.input(1).count(), box.size());
    const Ints steps = node.input(4) ? node.value(4).ints() : Ints(axes.size(), 1);
    for (size_t k = 0; k < axes.size(); ++k) {
      const Steps taken(box[axes[k]], starts[k], ends[k], steps[k]);
      box[axes[k]] = taken.count;
      placement = placement.shifted(static_cast<int>(axes[k]), taken.start);
      placement.strides[axes[k]] *= taken.step;
    }
  }

  Shape box;
  Placement placement;
};

/// Exporters spell "to the end" as a bound of at least this.
constexpr int64_t open_end = INT32_MAX;

Dims sliced_dims(const Infer& c) {
  const Dim count = c.dims(1, "starts", 1)[0];
  c.expect(2, "ends", {count});
  c.expect(3, "axes", {count});
  c.expect(4, "steps", {count});
  Dims dims = c.input(0).dims();
  const Ints axes = chosen_axes(c, 3, c.input(1).count(), dims.size());
  const Dims starts = c.sizes(1);
  const Dims ends = c.sizes(2);
  const Dims steps = c.input(4) ? c.sizes(4) : Dims::filled(starts.size(), 1);
  const bool bounds_known = c.has_value(1) && c.has_value(2) && (!c.input(4) || c.has_value(4));
  for (int k = 0; k < starts.size(); ++k) {
    Dim& size = dims[axes[k]];
    if (size.known() && bounds_known) {
      size = Steps(size.raw(), starts[k].raw(), ends[k].raw(), steps[k].raw()).count;
    } else if (!(starts[k] == 0 && steps[k] == 1 && (ends[k] == size || ends[k].raw() >= open_end))) {
      size = Dim();
    }
  }
  return dims;
}

void infer_slice(Infer& c) {
  c.set(0, unknown_dims(c.input(0).rank()));
  c.set(0, sliced_dims(c));
}

Values slice_bounds(const Node& node) { return {node.input(1), node.input(2), node.input(3), node.input(4)}; }

void slice_gradient(Gradient& g) {
  g.set(0, emit("ai.tenon.SliceGrad", Values(g.input(0)).append(slice_bounds(g)).append(g.output_grad(0))));
}

Run prepare_slice(Prepare& p) {
  const Window window(p);
  return read_box(p, window.box, window.placement);
}

Values expand_slice_grad(Rule& r) {
  return gradient_by_positions(r.input(0), r.input(5), [&](Value positions) {
    return emit("Slice", Values(positions).append(slice_bounds(r)));
  });
}

Run prepare_slice_grad(Prepare& p) {
  const Window window(p);
  const StridedCopy copy(p.input(0).dtype(), window.box, window.placement, Placement::dense(window.box));
  return [copy](Call& call) {
    fill_tensor(call.output(0));
    copy(call.output(0).raw(), call.input(5).raw());
  };
}

Values bounds_as_inputs(Rule& r) {
  const Value axes = r.has_attribute("axes") ? ints(r.attribute<Ints>("axes")) : Value();
  return emit("Slice", {r.input(0), ints(r.attribute<Ints>("starts")), ints(r.attribute<Ints>("ends")), axes});
}

/// PyTorch's exporters let a vector of no elements stand beside tensors of any rank.
bool is_placeholder(TypeView part) { return part.has_rank() && part.dims() == Dims{0}; }

void infer_concat(Infer& c) {
  std::optional<Dims> joined;
  Dim total = 0;
  for (int i = 0; i < c.input_count(); ++i) {
    if (is_placeholder(c.input(i))) continue;
    if (!c.input(i).has_rank()) {
      total = Dim();
      continue;
    }
    Dims dims = c.input(i).dims();
    const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
    total = total + std::exchange(dims[axis], Dim());
    if (!joined) joined = dims;
    require(!differs(*joined, dims), "input ", i, " has the shape ", c.input(i).dims(), ", but ", *joined,
            " is expected");
    for (int k = 0; k < dims.size(); ++k) (*joined)[k] = same((*joined)[k], dims[k], "sizes");
  }
  if (!joined && !total.known()) return;
  Dims dims = joined.value_or(Dims{0});
  dims[c.attribute<int64_t>("axis")] = total;
  c.set(0, dims);
}

void concat_gradient(Gradient& g) {
  const auto axis = g.attribute<int64_t>("axis");
  Values sizes;
  for (const Value part : g.inputs()) sizes.push_back(is_placeholder(part) ? ints({0}) : axis_size(part, axis));
  const Values parts = emit(g.input_count(), "Split", {g.output_grad(0), concat(sizes)}, {{"axis", axis}});
  for (int i = 0; i < g.input_count(); ++i) g.set(i, is_placeholder(g.input(i)) ? g.input(i) : parts[i]);
}

Run prepare_concat(Prepare& p) {
  const auto axis = p.attribute<int>("axis");
  Placement whole = Placement::dense(p.output(0).shape());
  struct Part {
    int input;
    StridedCopy copy;
    int64_t start;  // in bytes, if it is one run of the output; or -1
  };
  std::vector<Part> parts;
  const bool are_runs = p.output(0).shape().product(0, normalize_axis(axis, p.output(0).rank())) == 1;
  int64_t done = 0;
  for (int i = 0; i < p.input_count(); ++i) {
    if (p.input(i).count() == 0) continue;
    const Shape part = p.input(i).shape();
    const DType dtype = p.input(i).dtype();
    parts.push_back(
        {i, StridedCopy(dtype, part, whole, Placement::dense(part)), are_runs ? done * size_of(dtype) : -1});
    if (are_runs) p.may_embed(0, i, done);
    done += p.input(i).count();
    whole = whole.shifted(axis, part[axis]);
  }
  return [parts = std::move(parts)](Call& call) {
    std::byte* joined = call.output(0).raw();
    for (const auto& [i, copy, start] : parts) {
      if (start < 0 || call.input(i).raw() != joined + start) copy(joined, call.input(i).raw());
    }
  };
}

/// Equal parts, of which the last may be smaller if num_outputs is given.
std::vector<Dim> equal_parts(const Signature& node, Dim size) {
  const int count = node.output_count();
  require(node.attribute_or("num_outputs", count) == count, "num_outputs is ", node.attribute_or("num_outputs", count),
          ", but the node has ", count, " outputs");
  if (!size.known()) return std::vector<Dim>(count, size / count);
  require(node.has_attribute("num_outputs") || size.raw() % count == 0, "the size ", size, " does not split into ",
          count, " equal parts");
  const int64_t part = ceil_div(size.raw(), count);
  std::vector<Dim> parts;
  for (int i = 0; i < count; ++i) parts.emplace_back(std::clamp<int64_t>(size.raw() - i * part, 0, part));
  return parts;
}

std::vector<Dim> split_sizes(const Signature& node, Dim size) {
  if (!node.input(1)) return equal_parts(node, size);
  require(!node.has_attribute("num_outputs"), "both split and num_outputs are given");
  if (!node.has_value(1)) return std::vector<Dim>(node.output_count());
  const Ints given = node.value(1).ints();
  Dim total = 0;
  for (const int64_t part : given) {
    require(part >= 0, "split has a negative size: ", given);
    total = total + part;
  }
  require(!differs(total, size), "split ", given, " does not add up to the size ", size);
  return {given.begin(), given.end()};
}

void infer_split(Infer& c) {
  c.expect(1, "split", {c.output_count()});
  Dims dims = c.input(0).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  const std::vector<Dim> sizes = split_sizes(c, dims[axis]);
  for (int i = 0; i < c.output_count(); ++i) {
    dims[axis] = sizes[i];
    c.set(i, dims);
  }
}

void split_gradient(Gradient& g) {
  Values parts;
  for (int i = 0; i < g.output_count(); ++i) {
    parts.push_back(g.output_grad(i) ? g.output_grad(i) : zeros_like(g.output(i)));
  }
  g.set(0, concat(parts, g.attribute<int64_t>("axis")));
}

Run prepare_split(Prepare& p) {
  const auto axis = p.attribute<int>("axis");
  Shape part = p.input(0).shape();
  Placement whole = Placement::dense(part);
  const std::vector<Dim> sizes = split_sizes(p, part[axis]);
  std::vector<std::pair<int, StridedCopy>> copies;
  for (int i = 0; i < p.output_count(); whole = whole.shifted(axis, sizes[i++].raw())) {
    if (!p.output(i)) continue;
    part[axis] = sizes[i].raw();
    const StridedCopy copy(p.input(0).dtype(), part, Placement::dense(part), whole);
    if (copy.contiguous()) {
      p.view(i, 0, whole.offset);
    } else {
      copies.emplace_back(i, copy);
    }
  }
  if (copies.empty()) return {};
  return [copies = std::move(copies)](Call& call) {
    for (const auto& [i, copy] : copies) copy(call.output(i).raw(), call.input(0).raw());
  };
}

Values split_as_input(Rule& r) {
  const Value sizes = r.has_attribute("split") ? ints(r.attribute<Ints>("split")) : Value();
  return emit(r.output_count(), "Split", {r.input(0), sizes}, r.attributes({"split"}));
}

Op slice_inputs(const Op& op, uint32_t data_flags) {
  return op.type("T", any_or_string)
      .type("Tind", index_types)
      .input("data", "T", data_flags)
      .input("starts", "Tind")
      .input("ends", "Tind")
      .input("axes", index_types, param::optional)
      .input("steps", index_types, param::optional);
}

}  // namespace

Ints chosen_axes(const Signature& node, int i, int64_t count, int rank) {
  if (!node.input(i)) {
    require(count <= rank, count, " axes are given bounds, but the rank is ", rank);
    Ints leading(count);
    std::iota(leading.begin(), leading.end(), 0);
    return leading;
  }
  const Ints given = node.value(i).ints();
  Ints axes;
  for (const int64_t axis : given) {
    axes.push_back(normalize_axis(axis, rank));
    require(std::count(axes.begin(), axes.end(), axes.back()) == 1, "the axes ", given, " name an axis twice");
  }
  return axes;
}

TENON_OPS(pack) {
  pack.op("Slice", 1)
      .doc("Takes positions [start, end) of each given axis.")
      .input("data", "T")
      .output("output", "T")
      .type("T", any_or_string)
      .required<Ints>("starts")
      .required<Ints>("ends")
      .optional<Ints>("axes")
      .expansion(bounds_as_inputs)
      .example("[4, 5] <starts = [1], ends = [3], axes = [1]>");
  slice_inputs(pack.op("Slice", 10), param::moved)
      .doc("Takes positions start, start + step, ... before end, of each given axis.")
      .output("output", "T")
      .shape(infer_slice)
      .gradient(slice_gradient)
      .kernel(any_or_string, prepare_slice)
      .example("[4, 7], [2]{1, 6}, [2]{3, 0}, [2]{0, 1}, [2]{1, -2}")
      .example("[4, 7], [1]{0}, [1]{4}");

  slice_inputs(pack.op("ai.tenon", "SliceGrad", 1), param::shape_only)
      .doc("Zeros in the shape of data, with dY where Slice reads.")
      .input("dY", "T")
      .output("dX", "T")
      .shape([](Infer& c) {
        like_input(c);
        c.expect(5, "dY", sliced_dims(c));
      })
      .expansion(expand_slice_grad)
      .kernel(any_or_string, prepare_slice_grad);

  pack.op("Concat", 4)
      .doc("Joins tensors along an axis.")
      .role("concat")
      .input("inputs", "T", param::variadic | param::moved)
      .output("concat_result", "T")
      .type("T", any_or_string)
      .required<int64_t>("axis")
      .simplify([](Rule& r) { return r.input_count() == 1 ? r.inputs() : Values(); })
      .shape(infer_concat)
      .gradient(concat_gradient)
      .kernel(any_or_string, prepare_concat)
      .example("[2, 3], [2, 5] <axis = 1>")
      .example("[2, 8], [3, 8] <axis = 0>");

  const char* split_doc = "Cuts a tensor along an axis, into parts of the given sizes or into equal ones.";
  pack.op("Split", 2)
      .doc(split_doc)
      .input("input", "T")
      .output("outputs", "T", param::variadic)
      .type("T", any_or_string)
      .attribute("axis", 0)
      .optional<Ints>("split")
      .expansion(split_as_input);
  pack.op("Split", 13)
      .doc(split_doc)
      .input("input", "T")
      .input("split", DType::int64, param::optional)
      .output("outputs", "T", param::variadic)
      .type("T", any_or_string)
      .attribute("axis", 0)
      .optional<int64_t>("num_outputs")
      .shape(infer_split)
      .gradient(split_gradient)
      .kernel(any_or_string, prepare_split);
}

}  // namespace tenon
