// Convolution of channels-last images, its gradients, and its form with packed filters and a fused epilogue.
#include "plugins/nn/convolution/channels_last.hpp"

#include "plugins/common/product_operands.hpp"
#include "plugins/nn/convolution/winograd.hpp"

namespace tenon {
namespace {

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

void infer_conv(Infer& c) {
  const Dims dims = convolved_dims(c, filter_dims(c));
  c.expect(2, "B", {dims[-1]});
  c.set(0, dims);
}

Convolution convolution_of(const Prepare& p) {
  const Dims filter = filter_dims(p);
  return {.window = make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), filter.slice(2)),
          .filter = filter_shape(p, filter),
          .bf16 = p.attribute_or("bf16", p.allows_bf16())};
}

/// Without the rewrites, the filter is packed on every run.
Run prepare_conv(Prepare& p) {
  const Convolution conv = convolution_of(p);
  const ConvMethod method = plain_method(conv.filter, conv.bf16);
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

/// The method that the node names.
const ConvMethod& method_of(const AttributeReader& node, const Dims& filter) {
  const FilterShape shape = filter_shape(node, filter);
  return shape.form.axes > 0 ? winograd_method() : plain_method(shape, node.attribute<bool>("bf16"));
}

int64_t packed_size_of(const AttributeReader& node, const Dims& filter) {
  return method_of(node, filter).packed_size(filter_shape(node, filter));
}

std::optional<WinogradForm> winograd_form_of(const AttributeReader& node, const Dims& filter) {
  const Ints ones(std::max(filter.size() - 2, 0), 1);
  if (node.attribute<int64_t>("group") != 1) return std::nullopt;
  return winograd_form(known_sizes(filter.slice(2)), node.attribute_or("strides", ones),
                       node.attribute_or("dilations", ones));
}

Run prepare_filter_gradient(Prepare& p) {
  const Convolution conv = convolution_of(p);
  const auto scratch = p.scratch<float>(filter_gradient_scratch_size(conv));
  return [=](Call& call) {
    filter_gradient(conv, call.in<float>(0), call.in<float>(2), call.out<float>(0), scratch(call));
  };
}

Values choose_filter_gradient(Rule& r) {
  if (r.device() != "cpu" || r.input(0).dtype() != DType::float32) return {};
  if (!r.input(1).has_shape() || !r.input(2).has_rank() || !suits_winograd(r, r.input(2).dims())) return {};
  return emit("ai.tenon.WinogradFilterGrad", r.inputs(), r.attributes());
}

Run prepare_packed_conv(Prepare& p) {
  Convolution conv = convolution_of(p);
  conv.activation = read_activation(p, "activation");
  const ConvMethod method = method_of(p, filter_dims(p));
  return [=](Call& call) {
    method.run(conv, {call.in<float>(0), call.in<float>(1), call.in<float>(2), call.in<float>(3), call.out<float>(0)});
  };
}

Op conv_schema(const Pack& pack, const char* name) {
  return with_window(pack.op("ai.tenon", name, 1)).attribute("group", 1).input("X", "T").output("Y", "T");
}

Op filter_gradient_schema(const Pack& pack, const char* name) {
  return conv_schema(pack, name).input("W", "T", param::shape_only).input("dY", "T").shape([](Infer& c) {
    c.set(0, filter_dims(c));
    c.expect(2, "dY", convolved_dims(c, filter_dims(c)));
  });
}

}  // namespace

Dims filter_dims(const Signature& s) {
  if (s.has_attribute("filter_shape")) return s.attribute<Ints>("filter_shape");
  return s.input(1).has_rank() ? s.input(1).dims() : unknown_dims(s.input(0).rank());
}

void check_groups(const AttributeReader& node, const Dims& filter) {
  const auto groups = node.attribute<int64_t>("group");
  require(filter.size() >= 3, "W has the shape ", filter, ", but needs at least three axes");
  require(groups > 0 && !differs(filter[0] / groups * groups, filter[0]), "group is ", groups,
          ", but must divide the first axis of W, which has the shape ", filter);
}

FilterShape filter_shape(const AttributeReader& node, const Dims& filter) {
  check_groups(node, filter);
  const auto groups = node.attribute<int64_t>("group");
  FilterShape shape{groups, filter[0].raw() / groups, filter[1].raw(), filter.product(2).raw()};
  if (!node.attribute_or("winograd", false)) return shape;
  const std::optional<WinogradForm> form = winograd_form_of(node, filter);
  require(form && shape.inputs > 0 && shape.outputs > 0, "winograd has no form for W of the shape ", filter,
          " with this group, these strides and these dilations");
  shape.form = form.value_or(WinogradForm());
  return shape;
}

bool suits_winograd(const Rule& conv, const Dims& output) {
  const Dims dims = conv.input(1).dims();
  const std::optional<WinogradForm> form = winograd_form_of(conv, dims);
  if (!form || !conv.option<bool>("winograd")) return false;
  FilterShape filter = filter_shape(conv, dims);
  filter.form = *form;
  Shape positions;
  for (const Dim size : output.slice(1, output.size() - 1)) {
    // A sequence of unknown length may be a few frames of a stream. An image is rarely tiny, but in the widest layers.
    constexpr int64_t usual_side = 32;
    constexpr int64_t widest_early_layer = 256 * 256;
    if (!size.known() && (form->axes == 1 || filter.inputs * filter.outputs > widest_early_layer)) return false;
    positions.push_back(size.known() ? size.raw() : usual_side);
  }
  const Ints dilations = conv.attribute_or("dilations", Ints(form->axes, 1));
  return winograd_pays(filter, output[0].known() ? output[0].raw() : 1, positions, dilations, conv.training());
}

Value transposed_conv(const Node& node, Value x, Value filter, Value size, const Attributes& window) {
  // With fewer channels than a vector has lanes, a product that also spans the taps wastes less.
  constexpr int64_t least_channels = 8;
  const auto groups = node.attribute<int64_t>("group");
  const bool fills_vectors = filter.has_shape() && filter.rank() >= 3 && filter.count() > 0 &&
                             (filter.size(1) >= least_channels || (filter.size(1) == 1 && filter.size(0) == groups));
  if (!fills_vectors) return fold_products(node, x, filter, size, window);
  Attributes attributes = window;
  attributes.emplace_back("group", groups);
  return emit("ai.tenon.ChannelsLastConvTranspose", {x, filter, size}, attributes);
}

Value fold_products(const Node& node, Value x, Value filter, Value size, const Attributes& window) {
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
      given.size() == 5 && given[0] >= 0 && given[0] <= static_cast<double>(ConvActivation::Kind::gelu);
  require(is_valid, name, " is ", given, ", but a kind, two parameters, a scale and a shift are expected");
  const auto number = [&](int i) { return static_cast<float>(given[i]); };
  return {static_cast<ConvActivation::Kind>(given[0]), number(1), number(2), number(3), number(4)};
}

Value packed_conv(const Rule& conv, Value filter, const ConvEpilogue& epilogue) {
  const Shape shape = conv.input(1).shape();
  Attributes attributes = conv.attributes();
  attributes.emplace_back("winograd", suits_winograd(conv, conv.output(0).dims()));
  attributes.emplace_back("bf16", conv.allows_bf16());
  const Value packed = emit("ai.tenon.PackFilter", {filter}, attributes);
  attributes.emplace_back("filter_shape", Ints(shape.begin(), shape.end()));
  attributes.emplace_back("activation", to_numbers(epilogue.activation));
  return emit("ai.tenon.PackedConv", {conv.input(0), packed, epilogue.bias, epilogue.residual}, attributes);
}

TENON_OPS(pack) {
  pack.option({"winograd", 1});

  conv_schema(pack, "ChannelsLastConv")
      .doc("Conv of X [N, ..., C], with W as in Conv.")
      .input("W", "T")
      .input("B", "T", param::optional)
      .type("T", floats)
      .shape(infer_conv)
      .gradient(conv_gradient)
      .expansion(expand_conv)
      .kernel<float>(prepare_conv);

  filter_gradient_schema(pack, "ConvFilterGrad")
      .doc("The gradient of ChannelsLastConv for W.")
      .type("T", floats)
      .expansion(expand_filter_gradient)
      .kernel<float>(prepare_filter_gradient);

  filter_gradient_schema(pack, "WinogradFilterGrad")
      .doc("ConvFilterGrad by Winograd's method.")
      .type("T", DType::float32)
      .attribute("winograd", 1)
      .kernel<float>(prepare_filter_gradient)
      .example("[2, 7, 6, 3], [4, 3, 3, 3], [2, 5, 4, 4]");
  pack.rewrite("Winograd's filter gradient", "ai.tenon.ConvFilterGrad", Stage::fuse, choose_filter_gradient);

  with_window(pack.op("ai.tenon", "PackFilter", 1))
      .doc("Lays filters out for PackedConv on this processor.")
      .input("W", DType::float32)
      .output("packed", DType::float32)
      .attribute("group", 1)
      .attribute("winograd", 0)
      .attribute("bf16", 0)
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
      .attribute("bf16", 0)
      .required<Floats>("activation")
      .shape([](Infer& c) {
        infer_conv(c);
        c.expect(1, "packed", {packed_size_of(c, filter_dims(c))});
        c.expect(3, "residual", c.output(0).dims());
      })
      .kernel<float>(prepare_packed_conv);
}

}  // namespace tenon
