// ONNX's convolutions. Each moves its channels last and hands over to the ops of channels_last.cpp and fold.cpp;
// between layers, the transposes cancel.
#include "plugins/nn/convolution/channels_last.hpp"

namespace tenon {
namespace {

/// Of x, the filter and the output.
int rank_of(const Rule& r, Value filter) {
  if (filter.has_rank()) return filter.rank();
  return r.has_attribute("kernel_shape") ? static_cast<int>(r.attribute<Ints>("kernel_shape").size()) + 2
                                         : r.input(0).rank();
}

Ints per_axis(const Rule& r, const char* name, int count, int64_t fallback) {
  Ints given = r.attribute_or(name, Ints(count, fallback));
  require(std::ssize(given) == count, name, " is ", given, ", but ", count, " values are expected");
  return given;
}

void check_kernel_shape(const Rule& r, Value filter) {
  if (!r.has_attribute("kernel_shape") || !filter.has_rank()) return;
  const Dims kernel = r.attribute<Ints>("kernel_shape");
  require(!differs(kernel, filter.dims().slice(2)), "kernel_shape is ", kernel, ", but W has the shape ",
          filter.dims());
}

Value add_bias(Value y, Value bias) {
  if (!bias) return y;
  const Value vector = reshape(bias, shape_of(y, 1, 2));
  return y + per_channel(vector, y);
}

Value convolve(const Rule& r, Value x, Value filter, Value bias) {
  const int rank = rank_of(r, filter);
  return to_channels_first(emit("ai.tenon.ChannelsLastConv", {to_channels_last(x, rank), filter, bias}, r.attributes()),
                           rank);
}

Values conv_transpose(Rule& r) {
  const Value x = r.input(0);
  const Value filter = r.input(1);
  const int rank = rank_of(r, filter);
  const int axes = rank - 2;
  const Value channels_last = to_channels_last(x, rank);
  check_kernel_shape(r, filter);

  auto auto_pad = r.attribute<std::string_view>("auto_pad");
  Value size = shape_of(x, 2) * ints(per_axis(r, "strides", axes, 1));
  if (r.has_attribute("output_shape")) {
    // Some exporters list the batch and the channels too.
    const auto listed = static_cast<int>(r.attribute<Ints>("output_shape").size());
    size = slice(ints(per_axis(r, "output_shape", listed == rank ? rank : axes, 0)), 0, -axes, rank);
    if (auto_pad != "SAME_UPPER") auto_pad = "SAME_LOWER";
  } else if (!auto_pad.starts_with("SAME")) {
    const Ints pads = auto_pad == "VALID" ? Ints(2 * axes) : per_axis(r, "pads", 2 * axes, 0);
    const Ints strides = per_axis(r, "strides", axes, 1);
    Ints rest = per_axis(r, "output_padding", axes, 0);
    for (int i = 0; i < axes; ++i) rest[i] = (Dim(rest[i]) + 1 - strides[i] - pads[i] - pads[axes + i]).raw();
    size = size + ((shape_of(filter, 2) - 1) * ints(per_axis(r, "dilations", axes, 1)) + ints(rest));
  }
  Attributes attributes = r.attributes({"output_shape", "auto_pad", "group"});
  attributes.emplace_back("auto_pad", auto_pad);
  const Value y = transposed_conv(r, channels_last, filter, size, attributes);
  return add_bias(to_channels_first(y, rank), r.input(2));
}

/// Where each tap of each window lies along one axis before its offset, as [kernel..., positions...] broadcasts.
Value tap_positions(const Rule& r, int axis, int axes) {
  const auto steps = [&](Value tensor, int64_t step, int place) {
    const Value count = squeeze(shape_of(tensor, axis + 2, axis + 3), {0});
    const Value range = emit("Range", {scalar(DType::int64, 0), count, scalar(DType::int64, 1)});
    return along_first_axis(range * ints({step}), 2 * axes - place);
  };
  const Value taps = steps(r.input(1), per_axis(r, "dilations", axes, 1)[axis], axis);
  const Value windows = steps(r.input(2), per_axis(r, "strides", axes, 1)[axis], axes + axis);
  return cast(taps + windows - ints({per_axis(r, "pads", 2 * axes, 0)[axis]}), r.input(0).dtype());
}

/// Samples each group of channels at its taps, then multiplies by the filter.
Values deform_conv(Rule& r) {
  const Value x = r.input(0);
  const Value filter = r.input(1);
  const Value offset = r.input(2);
  const int axes = rank_of(r, filter) - 2;
  check_kernel_shape(r, filter);
  if (x.has_rank() && filter.has_rank() && offset.has_rank()) {
    const Dims expected = window_positions(r, x.dims().slice(2), filter.dims().slice(2));
    require(!differs(offset.dims().slice(2), expected), "offset has the shape ", offset.dims(),
            ", but the output's spatial sizes are ", expected);
  }
  const auto offset_groups = r.attribute<int64_t>("offset_group");
  const Value images = merge_axes(split_axis(x, 1, offset_groups), 0, 2);
  const Value count = shape_of(images, 0, 1);
  const Value positions = shape_of(offset, 2);
  const Value offsets = reshape(offset, concat({count, shape_of(filter, 2), ints({axes}), positions}));

  Values coordinates;
  for (int axis = axes - 1; axis >= 0; --axis) {
    const Value along = squeeze(slice(offsets, axes + 1, axis, axis + 1), {axes + 1}) + tap_positions(r, axis, axes);
    coordinates.push_back(unsqueeze(merge_axes(along, 1, axes + 2), {-1}));
  }
  Value samples = emit("ai.tenon.Sample", {images, concat(coordinates, -1)}, {{"in_pixels", 1}});
  if (r.input(4)) samples = samples * reshape(r.input(4), concat({count, ints({1}), shape_of(samples, 2)}));

  const Value rows = merge_axes(filter, 1);
  const Value channels = shape_of(x, 1, 2) * shape_of(merge_axes(filter, 2), 2);
  const Value columns = reshape(samples, concat({shape_of(x, 0, 1), channels, positions}));
  const auto groups = r.attribute<int64_t>("group");
  const Value y = emit("MatMul", {split_axis(rows, 0, groups), split_axis(merge_axes(columns, 2), 1, groups)});
  return add_bias(reshape(y, concat({shape_of(x, 0, 1), shape_of(filter, 0, 1), positions})), r.input(3));
}

Op float_conv_schema(const Pack& pack, const char* name) {
  return with_window(pack.op(name, 1))
      .attribute("group", 1)
      .traits(trait::safe_in_bf16)
      .input("X", "T")
      .input("W", "T")
      .input("B", "T", param::optional)
      .output("Y", "T")
      .type("T", floats);
}

}  // namespace

TENON_OPS(pack) {
  float_conv_schema(pack, "Conv")
      .doc("Correlates X [N, C, ...] with the filters W [M, C / group, ...], and adds B.")
      .hint<std::string>("__partials_type")
      .hint<int64_t>("__enable_conv_dithering")
      .expansion([](Rule& r) { return convolve(r, r.input(0), r.input(1), r.input(2)); })
      .example("[2, 4, 7, 6], [6, 2, 3, 2], [6] <group = 2, strides = [2, 1], pads = [1, 0, 1, 1]>")
      .example("[1, 32, 9, 10], [32, 32, 3, 3] <pads = [1, 1, 1, 1]>");

  float_conv_schema(pack, "ConvTranspose")
      .doc("The adjoint of Conv, with the filters W [C, M / group, ...].")
      .optional<Ints>("output_padding")
      .optional<Ints>("output_shape")
      .expansion(conv_transpose)
      .example("[2, 4, 3, 4], [4, 3, 3, 2], [3] <strides = [2, 1]>");

  pack.op("DeformConv", 19)
      .doc("Conv whose taps are moved by offset, read by linear interpolation and weighted by mask.")
      .input("X", "T")
      .input("W", "T")
      .input("offset", "T")
      .input("B", "T", param::optional)
      .input("mask", "T", param::optional)
      .output("Y", "T")
      .type("T", floats)
      .optional<Ints>("kernel_shape")
      .optional<Ints>("strides")
      .optional<Ints>("dilations")
      .optional<Ints>("pads")
      .attribute("group", 1)
      .attribute("offset_group", 1)
      .expansion(deform_conv)
      .example("[1, 2, 4, 4], [3, 2, 2, 2], [1, 8, 3, 3]");
}

}  // namespace tenon
