#include "plugins/common/images.hpp"

#include <numeric>

#include "plugins/common/thread_work.hpp"

namespace tenon {
namespace {

/// Keeps the arithmetic on a window's positions far from overflow.
constexpr int64_t largest_setting = int64_t{1} << 30;

Ints per_axis(const AttributeReader& node, const char* name, int count, int64_t least) {
  Ints given = node.attribute_or(name, Ints());
  if (given.empty()) given.assign(count, least);
  require(std::ssize(given) == count, name, " is ", given, ", but ", count, " values are expected");
  for (const int64_t item : given) {
    require(item >= least && item <= largest_setting, name, " is ", given, ", but its values must be from ", least,
            " to ", largest_setting);
  }
  return given;
}

struct WindowSettings {
  WindowSettings(const AttributeReader& node, int rank)
      : strides(per_axis(node, "strides", rank, 1)),
        dilations(per_axis(node, "dilations", rank, 1)),
        pads(per_axis(node, "pads", 2 * rank, 0)),
        output_padding(per_axis(node, "output_padding", rank, 0)),
        auto_pad(node.attribute_or<std::string_view>("auto_pad", "NOTSET")),
        ceil_mode(node.attribute_or("ceil_mode", false) && auto_pad == "NOTSET") {
    if (auto_pad != "NOTSET") pads.assign(pads.size(), 0);
  }

  bool pads_to_same() const { return auto_pad.starts_with("SAME"); }
  Dim extent(int axis, Dim kernel) const { return (kernel - 1) * dilations[axis] + 1; }

  Dim positions(int axis, Dim input, Dim kernel) const {
    const int64_t stride = strides[axis];
    if (pads_to_same()) return (input + (stride - 1)) / stride;
    const Dim padding = pads[axis] + pads[strides.size() + axis];
    const Dim slack = input + (padding - extent(axis, kernel) + (ceil_mode ? stride - 1 : 0) + stride);
    require(!slack.known() || slack.raw() >= stride, "a window of ", extent(axis, kernel),
            " does not fit spatial axis ", axis, ", which has the size ", input, " and ", padding, " of padding");
    const Dim count = slack / stride;
    if (!ceil_mode) return count;
    // A window may hang over the end, but must not start there.
    return count.known() ? std::min(count.raw(), ceil_div(input.raw() + pads[axis], stride)) : Dim();
  }

  Ints strides, dilations, pads, output_padding;
  std::string_view auto_pad;
  bool ceil_mode;
};

}  // namespace

Window::Window(int64_t images, std::vector<WindowAxis> axes) : images_(images), axes_(std::move(axes)) {
  for (const WindowAxis& axis : axes_) input_pixels_ *= axis.input;
  for (size_t i = 0; i + 1 < axes_.size(); ++i) {
    const WindowAxis& axis = axes_[i];
    Ints refined;
    refined.reserve((Dim(std::ssize(sources_)) * axis.output * axis.size).raw());
    for (int64_t row = 0; row < output_rows_ * axis.output; ++row) {
      for (int64_t tap = 0; tap < row_taps_ * axis.size; ++tap) {
        const int64_t outer = sources_[row / axis.output * row_taps_ + tap / axis.size];
        const int64_t inner = axis.source(row % axis.output, tap % axis.size);
        const bool inside = outer >= 0 && inner >= 0 && inner < axis.input;
        refined.push_back(inside ? outer * axis.input + inner * columns().input : -1);
      }
    }
    sources_ = std::move(refined);
    output_rows_ *= axis.output;
    row_taps_ *= axis.size;
  }
}

Window::Line Window::line_at(int64_t pixel, int64_t end) const {
  const int64_t width = columns().output;
  const int64_t row = pixel / width;
  const int64_t first = row * width;
  return {first,
          {pixel - first, std::min(end - first, width)},
          row / output_rows_ * input_pixels_,
          &sources_[row % output_rows_ * row_taps_]};
}

Op with_window(Op op) {
  return op.optional<Ints>("kernel_shape")
      .optional<Ints>("strides")
      .optional<Ints>("dilations")
      .optional<Ints>("pads")
      .choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
}

Dims spatial_dims(TypeView x) {
  require(x.rank() >= 3, "an image has the shape ", x.dims(),
          ", but needs a batch, channels and at least one more axis");
  return x.dims().slice(1, x.rank() - 1);
}

Dims window_positions(const AttributeReader& node, const Dims& image, const Dims& kernel) {
  require(kernel.size() == image.size(), "the kernel ", kernel, " does not fit an image of ", image);
  const WindowSettings settings(node, image.size());
  Dims positions;
  for (int axis = 0; axis < image.size(); ++axis) {
    require(!kernel[axis].known() || kernel[axis].raw() > 0, "the kernel ", kernel, " must have positive sizes");
    positions.push_back(settings.positions(axis, image[axis], kernel[axis]));
  }
  return positions;
}

Window make_window(const AttributeReader& node, int64_t images, const Dims& image, const Dims& kernel,
                   const Dims& positions) {
  const int rank = image.size();
  const WindowSettings settings(node, rank);
  const Dims outputs = positions.empty() ? window_positions(node, image, kernel) : positions;
  std::vector<WindowAxis> axes;
  for (int i = 0; i < rank; ++i) {
    WindowAxis axis{image[i].raw(),        outputs[i].raw(), kernel[i].raw(),        settings.strides[i],
                    settings.dilations[i], settings.pads[i], settings.pads[rank + i]};
    if (settings.pads_to_same()) {
      const Dim covered = (outputs[i] - 1) * axis.stride + settings.extent(i, kernel[i]) + settings.output_padding[i];
      const int64_t total = std::max<int64_t>(covered.raw() - axis.input, 0);
      axis.pad_before = settings.auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
      axis.pad_after = total - axis.pad_before;
    }
    axes.push_back(axis);
  }
  return {images, std::move(axes)};
}

void for_slabs(const Window& window, int64_t channels, const std::function<void(int64_t, Span)>& f) {
  constexpr int64_t width = 32;  // whole vectors and cache lines, so that threads share few
  const int64_t slabs = ceil_div(channels, width);
  const int64_t work = window.output_pixels() * window.taps() * width;
  parallel_for(window.images() * slabs, ceil_div(min_thread_elements, work + 1), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin / slabs; image * slabs < end; ++image) {
      const int64_t first = image * slabs;
      f(image, {std::max<int64_t>(begin - first, 0) * width, std::min((end - first) * width, channels)});
    }
  });
}

Ints channels_last_order(int rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Ints channels_first_order(int rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

Value to_channels_last(Value x, int rank) {
  require(rank >= 3, "the input has rank ", rank, ", but needs a batch, channels and at least one more axis");
  if (x.has_rank())
    require(x.rank() == rank, "the input has the shape ", x.dims(), ", but rank ", rank, " is expected");
  return transpose(x, channels_last_order(rank));
}

Value to_channels_first(Value x, int rank) { return transpose(x, channels_first_order(rank)); }

Value per_channel(Value vector, Value x) {
  if (!x.has_rank()) return reshape(vector, concat({shape_of(vector), full_like(shape_of(x, 2), 1)}));
  // Where the sizes are not known to match, the run must refuse a size of 1 rather than broadcast it.
  if (vector.has_rank() && vector.dims() != Dims{x.rank() > 1 ? x.dim(1) : 1}) {
    vector = reshape(vector, x.rank() > 1 ? shape_of(x, 1, 2) : ints({1}));
  }
  Ints axes(std::max(x.rank() - 2, 0));
  std::iota(axes.begin(), axes.end(), 1);
  return axes.empty() ? vector : unsqueeze(vector, axes);
}

Value along_first_axis(Value parameter, int rank) {
  Ints shape(rank, 1);
  shape[0] = -1;
  return reshape(parameter, ints(shape));
}

Value split_axis(Value x, int64_t axis, int64_t parts) {
  require(parts > 0, "an axis cannot be split into ", parts, " groups");
  if (x.has_rank() && x.dim(axis).known()) {
    require(x.size(axis) % parts == 0, "an axis of size ", x.size(axis), " cannot be split into ", parts, " groups");
  }
  const int64_t next = axis == -1 ? max_rank : axis + 1;
  const Value count = ints({parts});
  return reshape(x, concat({shape_of(x, 0, axis), count, shape_of(x, axis, next) / count, shape_of(x, next)}));
}

Value merge_axes(Value x, int64_t first, int64_t last) {
  const Value merged = reduce("ReduceProd", shape_of(x, first, last), {0}, true);
  return reshape(x, concat({shape_of(x, 0, first), merged, shape_of(x, last)}));
}

Value lp_norm(Value x, double p, const std::function<Value(Value)>& sum) {
  require(p > 0, "p is ", p, ", but must be positive");
  if (p == 1) return sum(emit("Abs", {x}));
  const Value total = sum(p == 2 ? x * x : emit("Pow", {emit("Abs", {x}), scalar(x.dtype(), p)}));
  const Value is_zero = equal(total, scalar(x.dtype(), 0));
  const Value positive = where(is_zero, 1, total);
  return where(is_zero, 0, p == 2 ? emit("Sqrt", {positive}) : emit("Pow", {positive, scalar(x.dtype(), 1 / p)}));
}

}  // namespace tenon
