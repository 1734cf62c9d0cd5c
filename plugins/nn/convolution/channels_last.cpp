// Convolution of channels-last images, its gradients, and its form with packed filters and a fused epilogue.
#include "plugins/nn/convolution/channels_last.hpp"

namespace tenon {
namespace {

FilterShape filter_shape(const AttributeReader& node, const Dims& filter) {
  const auto groups = node.attribute<int64_t>("group");
  return {groups, filter[0].raw() / groups, filter[1].raw(), filter.product(2).raw()};
}

void check_groups(const AttributeReader& node, const Dims& filter) {
  const auto groups = node.attribute<int64_t>("group");
  require(groups > 0 && !differs(filter[0] / groups * groups, filter[0]), "group is ", groups,
          ", but must divide the first axis of W, which has the shape ", filter);
}

/// Checks input 0 against the filter.
Dims convolved_dims(const Infer& c, const Dims& filter) {
  const Dims image = spatial_dims(c.input(0));
  require(filter.size() == image.size() + 2, "W has the shape ", filter, ", but X has rank ", image.size() + 2);
  check_groups(c, filter);
  const Dim channels = filter[1] * c.attribute<int64_t>("group");
  require(!differs(c.input(0).dim(-1), channels), "X has ", c.input(0).dim(-1), " channels, but W of the shape ",
          filter, " with group ", c.attribute<int64_t>("group"), " takes ", channels);
  const Dims kernel = c.has_attribute("kernel_shape") ? c.attribute<Ints>("kernel_shape") : filter.slice(2);
  require(!differs(kernel, filter.slice(2)), "kernel_shape is ", kernel, ", but W has the shape ", filter);
  return Dims{c.input(0).dim(0)}.append(window_positions(c, image, kernel)).append({filter[0]});
}

Dims filter_dims(const Signature& s) {
  if (s.has_attribute("filter_shape")) return s.attribute<Ints>("filter_shape");
  return s.input(1).has_rank() ? s.input(1).dims() : unknown_dims(s.input(0).rank());
}

void infer_conv(Infer& c) {
  const Dims dims = convolved_dims(c, filter_dims(c));
  c.expect(2, "B", {dims[-1]});
  c.set(0, dims);
}

Convolution convolution_of(const Prepare& p) {
  const Dims filter = filter_dims(p);
  return {make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), filter.slice(2)), filter_shape(p, filter)};
}

/// Without the rewrites, the filter is packed on every run.
Run prepare_conv(Prepare& p) {
  const Convolution conv = convolution_of(p);
  const ConvMethod method = conv.filter.is_depthwise() ? depthwise_method() : product_method();
  const auto packed = p.scratch<float>(method.packed_size(conv.filter));
  return [=](Call& call) {
    method.pack(conv.filter, call.in<float>(1), packed(call));
    method.run(conv, {call.in<float>(0), packed(call), call.in<float>(2), nullptr, call.out<float>(0)});
  };
}

// Other element types, and the adjoint, are products between the windows [pixel, tap, group, input], the filters
// [group, output, input, tap] and the results [pixel, group, output].

Value in_groups(const Node& node, Value x, int64_t axis) {
  return split_axis(x, axis, node.attribute<int64_t>("group"));
}
Value grouped_filter(const Node& node, Value filter) { return in_groups(node, merge_axes(filter, 2), 0); }
Value grouped_pixels(const Node& node, Value y) { return in_groups(node, merge_axes(y, 0, -1), -1); }
Value grouped_windows(const Node& node, Value windows) { return in_groups(node, merge_axes(windows, 0, -2), -1); }
Value einsum(const char* equation, Value a, Value b) { return emit("Einsum", {a, b}, {{"equation", equation}}); }

Value windows_of(const Node& node) {
  return emit("ai.tenon.Unfold", {node.input(0), shape_of(node.input(1), 2)}, node.attributes({"group"}));
}

Values expand_conv(Rule& r) {
  const Value filter = r.input(1);
  const Value windows = windows_of(r);
  const Value sums = einsum("ptgi,goit->pgo", grouped_windows(r, windows), grouped_filter(r, filter));
  const Value y = reshape(sums, concat({shape_of(windows, 0, -2), shape_of(filter, 0, 1)}));
  return r.input(2) ? y + reshape(r.input(2), shape_of(filter, 0, 1)) : y;
}

Values expand_filter_gradient(Rule& r) {
  const Value sums = einsum("ptgi,pgo->goit", grouped_windows(r, windows_of(r)), grouped_pixels(r, r.input(2)));
  return reshape(sums, shape_of(r.input(1)));
}

bool is_all_ones(const Node& node, const char* attribute) {
  const Ints items = node.attribute_or(attribute, Ints());
  return std::count(items.begin(), items.end(), 1) == std::ssize(items);
}

/// With strides of 1, the adjoint is a convolution too: by the mirrored filters, with inputs and outputs swapped.
/// False where that would take negative pads, or sizes that are not known.
Value mirrored_conv(const Node& node, Value dy) {
  const Value filter = node.input(1);
  if (!is_all_ones(node, "strides") || !filter.has_shape()) return {};
  const Dims kernel = filter.dims().slice(2);
  const int axes = kernel.size();
  const Dims one_pixel = Dims::filled(axes, 1);
  const Window window = make_window(node, 1, one_pixel, kernel, one_pixel);
  Ints pads(2 * axes);
  for (int i = 0; i < axes; ++i) {
    const WindowAxis& axis = window.axes()[i];
    pads[i] = (axis.size - 1) * axis.dilation - axis.pad_before;
    pads[axes + i] = (axis.size - 1) * axis.dilation - axis.pad_after;
  }
  if (*std::min_element(pads.begin(), pads.end()) < 0) return {};

  const Value swapped = transpose(grouped_filter(node, filter), {0, 2, 1, 3});
  const Value mirrored = emit("Slice", {swapped, ints({-1}), ints({INT64_MIN}), ints({3}), ints({-1})});
  Attributes attributes = node.attributes({"pads", "auto_pad"});
  attributes.emplace_back("pads", pads);
  const Value shape = concat({shape_of(merge_axes(mirrored, 0, 2), 0, 2), shape_of(filter, 2)});
  return emit("ai.tenon.ChannelsLastConv", {dy, reshape(mirrored, shape)}, attributes);
}

void conv_gradient(Gradient& g) {
  const Value x = g.input(0);
  const Value dy = g.output_grad(0);
  if (g.needs(0)) {
    const Value dx = mirrored_conv(g, dy);
    g.set(0, dx ? dx : transposed_conv(g, dy, g.input(1), shape_of(x, 1, -1), g.attributes({"group"})));
  }
  if (g.needs(1)) g.set(1, emit("ai.tenon.ConvFilterGrad", {x, g.input(1), dy}, g.attributes()));
  if (g.needs(2)) g.set(2, sum_like(dy, g.input(2)));
}

bool suits_winograd(const Rule& conv, const Shape& filter) {
  constexpr int64_t max_blind_size = 1 << 16;  // of inputs * outputs, while the image's size is not known
  if (filter.slice(2) != Shape{3, 3} || conv.attribute<int64_t>("group") != 1) return false;
  if (!is_all_ones(conv, "strides") || !is_all_ones(conv, "dilations")) return false;
  if (std::min(filter[0], filter[1]) < winograd_min_channels) return false;
  const Dims output = conv.output(0).dims();
  if (output[1] == 1 || output[2] == 1) return false;
  const Dim pixels = output.product(output[0].known() ? 0 : 1, 3);
  return pixels.known() ? pixels.raw() >= winograd_min_pixels : filter[0] * filter[1] <= max_blind_size;
}

/// The method that the node names, which must fit its filter.
const ConvMethod& method_of(const AttributeReader& node, const Dims& filter) {
  check_groups(node, filter);
  if (!node.attribute<bool>("winograd")) {
    return filter_shape(node, filter).is_depthwise() ? depthwise_method() : product_method();
  }
  const bool fits = filter.slice(2) == Dims{3, 3} && node.attribute<int64_t>("group") == 1;
  require(fits, "winograd needs 3 x 3 filters in one group, but W has the shape ", filter);
  return winograd_method();
}

int64_t packed_size_of(const AttributeReader& node, const Dims& filter) {
  return method_of(node, filter).packed_size(filter_shape(node, filter));
}

Run prepare_packed_conv(Prepare& p) {
  Convolution conv = convolution_of(p);
  conv.activation = read_activation(p, "activation");
  require(!p.attribute<bool>("winograd") || winograd_can_run(conv.window, conv.filter),
          "winograd needs strides and dilations of 1");
  const ConvMethod method = method_of(p, filter_dims(p));
  return [=](Call& call) {
    method.run(conv, {call.in<float>(0), call.in<float>(1), call.in<float>(2), call.in<float>(3), call.out<float>(0)});
  };
}

Op conv_schema(const Pack& pack, const char* name) {
  return with_window(pack.op("ai.tenon", name, 1)).attribute("group", 1).input("X", "T").output("Y", "T");
}

}  // namespace

Value transposed_conv(const Node& node, Value x, Value filter, Value size, const Attributes& window) {
  const Value pixels = grouped_pixels(node, x);
  const Value filters = grouped_filter(node, filter);
  require(!differs(pixels.dim(2), filters.dim(1)), "X has ", x.dim(-1), " channels, but W takes ",
          filters.dim(0) * filters.dim(1));
  const bool depthwise = filters.dim(1) == 1 && filters.dim(2) == 1;
  const Value products = depthwise ? unsqueeze(pixels, {1}) * transpose(squeeze(filters, {2}), {2, 0, 1})
                                   : einsum("pgo,goit->ptgi", pixels, filters);
  const Value windows = reshape(products, concat({shape_of(x, 0, -1), shape_of(merge_axes(products, 2), 1)}));
  return emit("ai.tenon.Fold", {windows, shape_of(filter, 2), size}, window);
}

Floats to_numbers(const ConvActivation& f) { return {static_cast<double>(f.kind), f.a, f.b, f.scale, f.shift}; }

ConvActivation read_activation(const AttributeReader& node, const char* name) {
  const auto given = node.attribute<Floats>(name);
  const bool is_valid =
      given.size() == 5 && given[0] >= 0 && given[0] <= static_cast<double>(ConvActivation::Kind::sigmoid);
  require(is_valid, name, " is ", given, ", but a kind, two parameters, a scale and a shift are expected");
  const auto number = [&](int i) { return static_cast<float>(given[i]); };
  return {static_cast<ConvActivation::Kind>(given[0]), number(1), number(2), number(3), number(4)};
}

Value packed_conv(const Rule& conv, Value filter, const ConvEpilogue& epilogue) {
  const Shape shape = conv.input(1).shape();
  const Attribute winograd("winograd", suits_winograd(conv, shape));
  const Value packed = emit("ai.tenon.PackFilter", {filter}, {winograd, {"group", conv.attribute<int64_t>("group")}});
  Attributes attributes = conv.attributes();
  attributes.insert(
      attributes.end(),
      {winograd, {"filter_shape", Ints(shape.begin(), shape.end())}, {"activation", to_numbers(epilogue.activation)}});
  return emit("ai.tenon.PackedConv", {conv.input(0), packed, epilogue.bias, epilogue.residual}, attributes);
}

TENON_OPS(pack) {
  conv_schema(pack, "ChannelsLastConv")
      .doc("Conv of X [N, ..., C], with W as in Conv.")
      .input("W", "T")
      .input("B", "T", param::optional)
      .type("T", floats)
      .shape(infer_conv)
      .gradient(conv_gradient)
      .expansion(expand_conv)
      .kernel<float>(prepare_conv);

  conv_schema(pack, "ConvFilterGrad")
      .doc("The gradient of ChannelsLastConv for W.")
      .input("W", "T", param::shape_only)
      .input("dY", "T")
      .type("T", floats)
      .shape([](Infer& c) {
        c.set(0, filter_dims(c));
        c.expect(2, "dY", convolved_dims(c, filter_dims(c)));
      })
      .expansion(expand_filter_gradient)
      .kernel<float>([](Prepare& p) -> Run {
        const Convolution conv = convolution_of(p);
        const auto scratch = p.scratch<float>(filter_gradient_scratch_size(conv));
        return [=](Call& call) {
          filter_gradient(conv, call.in<float>(0), call.in<float>(2), call.out<float>(0), scratch(call));
        };
      });

  pack.op("ai.tenon", "PackFilter", 1)
      .doc("Lays filters out for PackedConv on this processor.")
      .input("W", DType::float32)
      .output("packed", DType::float32)
      .attribute("group", 1)
      .attribute("winograd", 0)
      .shape([](Infer& c) { c.set(0, {c.input(0).has_shape() ? packed_size_of(c, c.input(0).dims()) : Dim()}); })
      .kernel<float>([](Call& call) {
        const Dims filter = call.input(0).dims();
        method_of(call, filter).pack(filter_shape(call, filter), call.in<float>(0), call.out<float>(0));
      });

  conv_schema(pack, "PackedConv")
      .doc("activation(ChannelsLastConv + residual), with filters from PackFilter.")
      .input("packed", "T")
      .input("B", "T", param::optional)
      .input("residual", "T", param::optional)
      .type("T", DType::float32)
      .required<Ints>("filter_shape")
      .attribute("winograd", 0)
      .required<Floats>("activation")
      .shape([](Infer& c) {
        infer_conv(c);
        c.expect(1, "packed", {packed_size_of(c, filter_dims(c))});
        c.expect(3, "residual", c.output(0).dims());
      })
      .kernel<float>(prepare_packed_conv);
}

}  // namespace tenon
