// Ops that only move elements: views, transposes, slices, joins and padding.
#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// With a shorter side, most of a transposition's tile would stay empty.
constexpr int least_transposed_side = TILE / 2;

int find_source_axis(const Layout& layout) {
  if (layout.stride[0][0] != 1 || layout.stride[1][0] == 1 || layout.size[0] < least_transposed_side) return 0;
  for (int axis = 1; axis < layout.rank; ++axis) {
    if (layout.stride[1][axis] == 1 && layout.size[axis] >= least_transposed_side) return axis;
  }
  return 0;
}

/// The kernel of an op whose output is a box of input 0: a view, if its elements are adjacent there.
Run read_box(Prepare& p, const Shape& box, const Strides& strides, int64_t start = 0) {
  const Layout source = make_layout(box, {strides});
  if (source.rank == 0 || (source.rank == 1 && source.stride[0][0] == 1)) {
    p.view(0, 0, start);
    return {};
  }
  return [start, copy = BoxCopy(p, box, row_major(box), strides)](Call& call) {
    copy(call.output(0), Array(call.input(0)) + start);
  };
}

Run prepare_transpose(Prepare& p) {
  const Strides dense = row_major(p.input(0).shape());
  const Ints perm = p.attribute_or("perm", Ints());
  Strides strides;
  for (int axis = 0; axis < dense.size(); ++axis) strides.push_back(dense[perm.empty() ? -1 - axis : perm[axis]]);
  return read_box(p, p.output(0).shape(), strides);
}

Run prepare_expand(Prepare& p) {
  return read_box(p, p.output(0).shape(), broadcast_strides(p.input(0).shape(), p.output(0).shape()));
}

/// Where the slice of shape `box` lies in input 0. Inputs 1 to 4 are the starts, ends, axes and steps.
struct Sliced {
  Sliced(const Prepare& p, const Shape& box) : strides(row_major(p.input(0).shape())) {
    const Ints starts = p.value(1).ints();
    const Ints axes = p.input(3) ? p.value(3).ints() : Ints();
    const Ints steps = p.input(4) ? p.value(4).ints() : Ints(starts.size(), 1);
    for (int64_t k = 0; k < std::ssize(starts); ++k) {
      const int64_t axis = axes.empty() ? k : axes[k];
      const int64_t size = p.input(0).size(axis);
      start += strides[axis] * std::max<int64_t>(std::min(starts[k] < 0 ? starts[k] + size : starts[k], size - 1), 0);
      if (box[axis] > 1) strides[axis] *= steps[k];
    }
  }

  Strides strides;
  int64_t start = 0;
};

Run prepare_slice(Prepare& p) {
  const Sliced sliced(p, p.output(0).shape());
  return read_box(p, p.output(0).shape(), sliced.strides, sliced.start);
}

Run prepare_slice_gradient(Prepare& p) {
  const Shape box = p.input(5).shape();
  const Sliced sliced(p, box);
  const BoxCopy clear(p, p.output(0).count());
  const BoxCopy copy(p, box, sliced.strides, row_major(box));
  return [=](Call& call) {
    clear(call.output(0));
    copy(Array(call.output(0)) + sliced.start, call.input(5));
  };
}

/// One of the tensors that lie side by side in a whole.
struct Part {
  int operand;
  int64_t start;
  BoxCopy copy;
};

Run prepare_concat(Prepare& p) {
  const auto axis = p.attribute<int64_t>("axis");
  const Strides whole = row_major(p.output(0).shape());
  std::vector<Part> parts;
  int64_t start = 0;
  for (int i = 0; i < p.input_count(); ++i) {
    const Shape shape = p.input(i).shape();
    if (shape.product() == 0) continue;
    parts.push_back({i, start, BoxCopy(p, shape, whole, row_major(shape))});
    start += shape[axis] * whole[axis];
  }
  return [parts](Call& call) {
    for (const Part& part : parts) part.copy(Array(call.output(0)) + part.start, call.input(part.operand));
  };
}

Run prepare_split(Prepare& p) {
  const auto axis = p.attribute<int64_t>("axis");
  const Strides whole = row_major(p.input(0).shape());
  const bool is_outermost = Lines(p.input(0).shape(), axis).outer == 1;
  std::vector<Part> parts;
  int64_t start = 0;
  for (int i = 0; i < p.output_count(); ++i) {
    const Shape shape = p.output(i).shape();
    if (is_outermost) {
      p.view(i, 0, start);
    } else {
      parts.push_back({i, start, BoxCopy(p, shape, row_major(shape), whole)});
    }
    start += shape[axis] * whole[axis];
  }
  if (is_outermost) return {};
  return [parts](Call& call) {
    for (const Part& part : parts) part.copy(call.output(part.operand), Array(call.input(0)) + part.start);
  };
}

/// `before` has each axis's padding, which crops where it is negative.
Run pad_input(Prepare& p, int mode, const Shape& before) {
  const Shape padded = p.output(0).shape();
  const Shape shape = p.input(0).shape();
  const Strides strides = row_major(shape);
  Padding padding{.rank = shape.size(), .mode = mode};
  int64_t start = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const int k = shape.size() - 1 - axis;
    const int64_t cropped = -std::clamp<int64_t>(before[axis], -shape[axis], 0);
    padding.size[k] = narrow(padded[axis]);
    padding.before[k] = narrow(std::clamp<int64_t>(before[axis], 0, padded[axis]));
    padding.kept[k] = narrow(std::min(shape[axis] - cropped, padded[axis] - padding.before[k]));
    padding.stride[k] = narrow(strides[axis]);
    require(mode == pad_constant || padding.kept[k] > 0, "an empty axis cannot be padded but with a constant");
    start += cropped * strides[axis];
  }
  const bool has_filler = p.input(2) && p.input(2).count() > 0;
  return [=, kernel = Kernel(p, "pad")](Call& call) {
    const Array y = call.output(0);
    kernel.items(padded.product(), {padded.product(), padding, size_of(y.dtype), Array(call.input(0)) + start,
                                    has_filler ? call.input(2) : TensorView(), y});
  };
}

Run prepare_pad(Prepare& p) {
  const Ints pads = p.value(1).ints();
  const Ints axes = p.input(3) ? p.value(3).ints() : Ints();
  Shape before = Shape::filled(p.input(0).rank(), 0);
  for (int64_t k = 0; k < std::ssize(pads) / 2; ++k) before[axes.empty() ? k : axes[k]] = pads[k];
  const auto mode = p.attribute<std::string_view>("mode");
  return pad_input(p,
                   mode == "edge"      ? pad_edge
                   : mode == "reflect" ? pad_reflect
                   : mode == "wrap"    ? pad_wrap
                                       : pad_constant,
                   before);
}

Run prepare_tile(Prepare& p) { return pad_input(p, pad_wrap, Shape::filled(p.input(0).rank(), 0)); }

}  // namespace

BoxCopy::BoxCopy(const Prepare& p, const Shape& box, const Strides& to, const Strides& from)
    : layout_(make_layout(box, {to, from})),
      source_axis_(find_source_axis(layout_)),
      copy_(p, "copy_box"),
      transpose_(p, "copy_transposed") {}

void BoxCopy::operator()(Array to, Array from) const {
  const int64_t bytes = size_of(to.dtype);
  if (source_axis_ == 0 || bytes != sizeof(uint32_t) || !from)
    return copy_.items(layout_.count, {layout_, bytes, from, to});
  Layout rest = layout_;
  const int rows = std::exchange(rest.size[0], 1);
  const int columns = std::exchange(rest.size[source_axis_], 1);
  const int64_t tiles = ceil_div(rows, TILE) * ceil_div(columns, TILE);
  transpose_.groups(layout_.count / rows / columns * tiles,
                    {rest, rows, columns, rest.stride[1][0], rest.stride[0][source_axis_], from, to});
}

TENON_OPS(pack) {
  pack.relies_on("tensor");
  for (const char* op : {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "ai.tenon.FitTarget"}) {
    add_kernel(pack, op, any_type, view_input, {1});
  }
  add_kernel(pack, "Transpose", any_type, prepare_transpose);
  add_kernel(pack, "Expand", any_type, prepare_expand, {1});
  add_kernel(pack, "Tile", any_type, prepare_tile, {1});
  add_kernel(pack, "Slice", any_type, prepare_slice, {1, 2, 3, 4});
  add_kernel(pack, "ai.tenon.SliceGrad", any_type, prepare_slice_gradient, {1, 2, 3, 4});
  add_kernel(pack, "Concat", any_type, prepare_concat);
  add_kernel(pack, "Split", any_type, prepare_split, {1});
  add_kernel(pack, "Pad", any_type, prepare_pad, {1, 3});
}

}  // namespace tenon::gpu
