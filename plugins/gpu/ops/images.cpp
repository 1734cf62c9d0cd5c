// Pooling, and the copies of windows that turn a convolution into a matrix product.
#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// Input 0 has a batch, its spatial axes, and `trailing` more.
template <int trailing>
bool has_few_axes(const Node& node) {
  return node.input(0).has_rank() && node.input(0).rank() - 1 - trailing <= IMAGE_AXES;
}

Run prepare_unfold(Prepare& p) {
  const Shape patches = p.output(0).shape();
  const Window window =
      make_window(p, spatial_shape(p.input(0)), patches.slice(1, patches.size() - 2), p.value(1).ints(), patches[-1]);
  return [=, kernel = Kernel(p, "unfold")](Call& call) {
    const TensorView y = call.output(0);
    kernel.items(y.count(), {y.count(), window, size_of(y.dtype()), call.input(0), y});
  };
}

Run prepare_fold(Prepare& p) {
  const Shape patches = p.input(0).shape();
  const Window window =
      make_window(p, spatial_shape(p.output(0)), patches.slice(1, patches.size() - 2), p.value(1).ints(), patches[-1]);
  return [=, kernel = Kernel(p, "fold", p.input(0).dtype())](Call& call) {
    kernel.items(call.output(0).count(), {call.output(0).count(), window, call.input(0), call.output(0)});
  };
}

int pool_kind(const AttributeReader& node) {
  if (!node.has_attribute("sums")) return pool_max;
  if (node.attribute<bool>("sums")) return pool_sum;
  return node.attribute<bool>("count_include_pad") ? pool_mean_with_padding : pool_mean;
}

/// Without a kernel_shape, the window is the whole image.
Window pool_window(const Prepare& p, TypeView pooled) {
  const Shape image = spatial_shape(p.input(0));
  const Shape kernel = p.has_attribute("kernel_shape") ? Shape(p.attribute<Ints>("kernel_shape")) : image;
  return make_window(p, image, spatial_shape(pooled), kernel, pooled.size(-1));
}

Run prepare_pool(Prepare& p) {
  const Kernel kernel(p, "pool", p.input(0).dtype());
  return [kernel, window = pool_window(p, p.output(0)), kind = pool_kind(p)](Call& call) {
    kernel.items(call.output(0).count(), {call.output(0).count(), window, kind, call.input(0), call.output(0)});
  };
}

Run prepare_pool_gradient(Prepare& p) {
  const Kernel kernel(p, "pool_gradient", p.input(0).dtype());
  return [kernel, window = pool_window(p, p.input(1)), kind = pool_kind(p)](Call& call) {
    const TensorView x = kind == pool_max ? call.input(0) : TensorView();
    const TensorView dx = call.output(0);
    kernel.items(dx.count(), {dx.count(), window, kind, x, call.input(1), call.input(2), dx});
  };
}

}  // namespace

Window make_window(const AttributeReader& node, const Shape& image, const Shape& positions, const Shape& kernel,
                   int64_t channels) {
  const int rank = image.size();
  const auto auto_pad = node.attribute<std::string_view>("auto_pad");
  const auto listed = [&](const char* name, int i, int64_t fallback) {
    const Ints given = node.attribute_or(name, Ints());
    return given.empty() ? fallback : given[i];
  };
  Window w{.pixels = narrow(image.product()),
           .positions = narrow(positions.product()),
           .taps = narrow(kernel.product()),
           .channels = narrow(channels)};
  for (int* sizes : {w.input, w.output, w.size, w.stride, w.dilation}) std::fill_n(sizes, IMAGE_AXES, 1);
  for (int i = 0, k = IMAGE_AXES - rank; i < rank; ++i, ++k) {
    w.input[k] = narrow(image[i]);
    w.output[k] = narrow(positions[i]);
    w.size[k] = narrow(kernel[i]);
    w.stride[k] = narrow(listed("strides", i, 1));
    w.dilation[k] = narrow(listed("dilations", i, 1));
    const int covered = narrow((positions[i] - 1) * w.stride[k] + (kernel[i] - 1) * w.dilation[k] + 1);
    if (auto_pad == "NOTSET") {
      w.before[k] = narrow(listed("pads", i, 0));
      w.after[k] = narrow(listed("pads", rank + i, 0));
    } else if (auto_pad != "VALID") {
      const int total = std::max(narrow(covered + listed("output_padding", i, 0) - image[i]), 0);
      w.before[k] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
      w.after[k] = total - w.before[k];
    }
    narrow(image[i] + w.before[k] + w.after[k]);
  }
  return w;
}

TENON_OPS(pack) {
  add_kernel(pack, "ai.tenon.Unfold", numbers, prepare_unfold, {1, 2}, has_few_axes<1>);
  add_kernel(pack, "ai.tenon.Fold", reals, prepare_fold, {1, 2}, has_few_axes<2>);
  for (const char* op : {"ai.tenon.ChannelsLastMaxPool", "ai.tenon.ChannelsLastAveragePool"}) {
    add_kernel(pack, op, reals, prepare_pool, {}, has_few_axes<1>);
  }
  for (const char* op : {"ai.tenon.MaxPoolGrad", "ai.tenon.AveragePoolGrad"}) {
    add_kernel(pack, op, reals, prepare_pool_gradient, {}, has_few_axes<1>);
  }
}

}  // namespace tenon::gpu
