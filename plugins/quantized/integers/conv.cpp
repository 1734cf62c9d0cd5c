// Convolutions of 8-bit integers. As with floats, ONNX's ops move their channels last.
#include <algorithm>

#include "plugins/common/derivatives.hpp"
#include "plugins/common/quantization.hpp"
#include "plugins/quantized/integers/fused.hpp"

namespace tenon {
namespace {

ByteShape filter_shape(const AttributeReader& node, const Shape& filter) {
  const auto groups = node.attribute<int64_t>("group");
  const Dim size = Dims(filter.begin(), filter.end()).product();
  const bool are_sizes = std::all_of(filter.begin(), filter.end(), [](int64_t size) { return size >= 0; });
  require(filter.size() >= 3 && are_sizes && size.raw() <= INT32_MAX, "W has the shape ", filter,
          ", but filters, channels and a kernel are expected");
  require(groups > 0 && filter[0] % groups == 0, "the ", filter[0], " filters cannot be split into ", groups,
          " groups");
  return with_wide_groups(
      {.channels = filter[1], .n = filter[0] / groups, .taps = filter.product(2), .groups = groups});
}

Dims integer_conv_dims(const Infer& c, const Dims& filter) {
  const TypeView x = c.input(0);
  require(filter.size() == x.rank(), "X has rank ", x.rank(), ", but W has the shape ", filter);
  const Dims kernel = filter.slice(2);
  if (c.has_attribute("kernel_shape")) {
    const Dims listed = c.attribute<Ints>("kernel_shape");
    require(!differs(listed, kernel), "kernel_shape is ", listed, ", but W has the shape ", filter);
  }
  const Dim channels = filter[1] * c.attribute<int64_t>("group");
  require(!differs(x.dim(-1), channels), "X has ", x.dim(-1), " channels, but W takes ", channels);
  return Dims{x.dim(0)}.append(window_positions(c, spatial_dims(x), kernel)).append({filter[0]});
}

/// Nothing if each pixel of a dense convolution is its own window.
std::optional<Window> byte_window(const Prepare& p, const Shape& filter) {
  const Window window =
      make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), Dims(filter.begin() + 2, filter.end()));
  const bool is_pointwise = std::ranges::all_of(window.axes(), [](const WindowAxis& axis) {
    return axis.size == 1 && axis.stride == 1 && axis.input == axis.output;
  });
  return is_pointwise && !filter_shape(p, filter).is_depthwise() ? std::nullopt : std::optional(window);
}

void pack_filters(const Call& call, TensorView filter, TensorView zero_points, int32_t* packed) {
  pack_bytes({.codes = Bytes(filter), .are_filters = true, .zero_points = zero_points},
             filter_shape(call, filter.shape()), packed);
}

Run prepare_conv_integer(Prepare& p) {
  const ByteShape shape = filter_shape(p, p.input(1).shape());
  const int64_t m = p.output(0).shape().product(0, p.output(0).rank() - 1);
  const auto packed = p.scratch<int32_t>(packed_size(shape));
  const auto scratch = p.scratch<uint8_t>(scratch_size(shape, m) * thread_count());
  return [=, window = byte_window(p, p.input(1).shape())](Call& call) {
    pack_filters(call, call.input(1), call.input(3), packed(call));
    multiply({.shape = shape,
              .m = m,
              .window = window ? &*window : nullptr,
              .a = Bytes(call.input(0)),
              .a_zero_point = only_zero_point(call.input(2)),
              .packed_b = packed(call),
              .c = call.out<int32_t>(0)},
             scratch(call));
  };
}

// That of the same convolution in floats. The zero points count as fixed.
void conv_integer_gradient(Gradient& g) {
  Value x = cast(g.input(0), DType::float32);
  Value filter = cast(g.input(1), DType::float32);
  if (g.input(2)) x = x - as_scalar(cast(g.input(2), DType::float32));
  if (g.input(3)) filter = filter - along_first_axis(cast(g.input(3), DType::float32), filter.rank());
  const auto convolve = [&](const Values& sides) { return emit("ai.tenon.ChannelsLastConv", sides, g.attributes()); };
  const Values found = gradients_of(convolve, {x, filter}, g.output_grad(0));
  g.set(0, found[0]);
  g.set(1, found[1]);
  g.zero(2);
  g.zero(3);
}

Values pack_constant_filters(Rule& r) {
  const Value filter = r.input(1);
  if (r.device() != "cpu" || !filter.has_shape()) return {};
  const Shape shape = filter.shape();
  const Value packed =
      emit("ai.tenon.PackQuantizedFilter", {filter, r.input(3)}, {{"group", r.attribute<int64_t>("group")}});
  Attributes attributes = r.attributes();
  attributes.emplace_back("packed_shape", Ints(shape.begin(), shape.end()));
  return start_byte_fusion("ai.tenon.QuantizedConv", r, packed, attributes);
}

/// Of x, the filters and the output.
int conv_rank(const Rule& r, Value filter) {
  if (filter.has_rank()) return filter.rank();
  return r.has_attribute("kernel_shape") ? static_cast<int>(r.attribute<Ints>("kernel_shape").size()) + 2
                                         : r.input(0).rank();
}

Value channels_last_sums(const Rule& r, Value filter, Value x_zero, Value filter_zero) {
  const Value x = to_channels_last(r.input(0), conv_rank(r, filter));
  return emit("ai.tenon.ChannelsLastConvInteger", {x, filter, x_zero, filter_zero}, r.attributes());
}

Values expand_qlinear_conv(Rule& r) {
  const Value filter = r.input(3);
  const Dim filters = filter.has_rank() ? filter.dim(0) : Dim();
  for (const auto& [i, name] : {std::pair(1, "x_scale"), {6, "y_scale"}, {7, "y_zero_point"}})
    expect_one_or(r.input(i), name, 1);
  expect_one_or(r.input(4), "w_scale", filters);
  const Value scale = as_scalar(r.input(1)) * as_vector(r.input(4)) / as_scalar(r.input(6));
  Value y = cast(channels_last_sums(r, filter, r.input(2), r.input(5)), DType::float32) * scale;
  if (const Value bias = r.input(8)) {
    require(!bias.has_rank() || !differs(bias.dims(), {filters}), "B has the shape ", bias.dims(), ", but there are ",
            filters, " filters");
    y = y + reshape(cast(bias, DType::float32), shape_of(filter, 0, 1)) * scale;
  }
  const Value codes = emit("QuantizeLinear", {y, scalar(DType::float32, 1), as_scalar(r.input(7))});
  return to_channels_first(codes, conv_rank(r, filter));
}

Op with_groups(const Op& op) { return with_window(op).attribute("group", 1); }

Op conv_integer_schema(const Op& op) {
  return with_groups(op)
      .input("x", "T1")
      .input("w", "T2")
      .input("x_zero_point", "T1", param::optional)
      .input("w_zero_point", "T2", param::optional)
      .output("y", DType::int32)
      .type("T1", byte_types)
      .type("T2", byte_types);
}

}  // namespace

TENON_OPS(pack) {
  conv_integer_schema(pack.op("ConvInteger", 10))
      .doc("Conv of 8-bit integers less their zero points, summed in 32 bits.")
      .traits(trait::surrogate_gradient)
      .expansion([](Rule& r) {
        return to_channels_first(channels_last_sums(r, r.input(1), r.input(2), r.input(3)), conv_rank(r, r.input(1)));
      })
      .example("[1, 4, 5, 6] in 0..99, int8[6, 2, 2, 3] in -99..99, []{3} <group = 2, pads = [1, 0, 1, 1]>");

  with_groups(pack.op("QLinearConv", 10))
      .doc("Conv of quantized tensors, quantized again.")
      .traits(trait::surrogate_gradient)
      .input("x", "T1")
      .input("x_scale", DType::float32, param::setting)
      .input("x_zero_point", "T1")
      .input("w", "T2")
      .input("w_scale", DType::float32, param::setting)
      .input("w_zero_point", "T2")
      .input("y_scale", DType::float32, param::setting)
      .input("y_zero_point", "T3")
      .input("B", DType::int32, param::optional)
      .output("y", "T3")
      .type("T1", byte_types)
      .type("T2", byte_types)
      .type("T3", byte_types)
      .expansion(expand_qlinear_conv)
      .example(
          "[1, 2, 4, 4] in 0..99, []{0.1}, []{3}, int8[3, 2, 2, 2] in -9..9, []{0.1}, int8[]{0}, []{0.3}, uint8[]{99}");

  conv_integer_schema(pack.op("ai.tenon", "ChannelsLastConvInteger", 1))
      .doc("ConvInteger of x [N, ..., C].")
      .traits(trait::surrogate_gradient)
      .shape([](Infer& c) {
        c.set(0, integer_conv_dims(c, c.input(1).dims()));
        expect_one_or(c.input(2), "x_zero_point", 1);
        expect_one_or(c.input(3), "w_zero_point", c.input(1).dim(0));
        filter_shape(c, c.input(1).shape());
      })
      .gradient(conv_integer_gradient)
      .kernel(byte_types, prepare_conv_integer)
      .example("[1, 5, 6, 19] in 0..99, int8[19, 1, 3, 3] in -99..99, []{3} <group = 19, pads = [1, 1, 1, 1]>");

  with_groups(fused_byte_schema(pack, "QuantizedConv"))
      .doc("QuantizedMatMul over the windows of A [N, ..., C], with filters from PackQuantizedFilter.")
      .shape([](Infer& c) {
        infer_fused_type(c);
        const auto shape = c.attribute<Ints>("packed_shape");
        const ByteShape filters = filter_shape(c, shape);
        infer_fused_dims(c, filters, integer_conv_dims(c, shape));
      })
      .kernel(byte_types,
              [](Prepare& p) {
                const auto shape = p.attribute<Ints>("packed_shape");
                return prepare_fused_bytes(p, filter_shape(p, shape), byte_window(p, shape));
              })
      .example(
          "(uint8[1, 3, 5, 6] x, int8[19, 3, 2, 2] w, float s) => (float[1, 19, 4, 5] y) { p = ConvInteger(x, w)  "
          "f = Cast <to = 1> (p)  y = Mul(f, s) }");

  pack.op("ai.tenon", "PackQuantizedFilter", 1)
      .doc("Lays out the filters of an 8-bit convolution as this processor reads them fastest.")
      .type("T", byte_types)
      .input("W", "T")
      .input("w_zero_point", "T", param::optional)
      .output("packed", DType::int32)
      .attribute("group", 1)
      .shape([](Infer& c) {
        const ByteShape shape = filter_shape(c, c.input(0).shape());
        expect_one_or(c.input(1), "w_zero_point", shape.columns());
        c.set(0, {packed_size(shape)});
      })
      .kernel(byte_types, [](Call& call) { pack_filters(call, call.input(0), call.input(1), call.out<int32_t>(0)); })
      .example("[19, 3, 2, 2] in 0..99");

  pack.rewrite("packed 8-bit filters", "ai.tenon.ChannelsLastConvInteger", Stage::fuse, pack_constant_filters);
}

}  // namespace tenon
