// Between images and their windows: Unfold, its adjoint Fold, and Col2Im. With a matrix product they make every
// convolution that has no kernel of its own.
#include "plugins/nn/convolution/fold.hpp"

#include "plugins/common/images.hpp"

namespace tenon {
namespace {

/// Bytes that are worth a thread.
constexpr int64_t fold_grain = 32768;

/// The taps of an image's first layer are a few bytes long, where calling memcpy would cost more than the copy.
inline void copy_bytes(const std::byte* from, int64_t count, std::byte* to) {
  if (count >= 16 && count <= 128) {
    for (int64_t i = 0; i < count - 16; i += 16) std::memcpy(to + i, from + i, 16);
    std::memcpy(to + count - 16, from + count - 16, 16);
  } else if (count >= 8 && count < 16) {
    std::memcpy(to, from, 8);
    std::memcpy(to + count - 8, from + count - 8, 8);
  } else {
    std::memcpy(to, from, count);
  }
}

Run prepare_unfold(Prepare& p) {
  const Dims positions = p.input(2) ? p.value(2).ints() : Dims();
  const Window window = make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), p.value(1).ints(), positions);
  const int64_t length = p.input(0).size(-1) * size_of(p.input(0).dtype());
  return [=](Call& call) {
    const int64_t row = window.taps() * length;
    parallel_for(window.images() * window.output_pixels(), ceil_div(fold_grain, row), [&](int64_t begin, int64_t end) {
      unfold(window, {begin, end}, call.input(0).raw(), length, length, call.output(0).raw() + begin * row, row);
    });
  };
}

template <class T>
Run prepare_fold(Prepare& p, T /*type*/) {
  const Dims dims = p.input(0).dims();
  const Window window =
      make_window(p, dims[0].raw(), p.value(2).ints(), p.value(1).ints(), dims.slice(1, dims.size() - 2));
  const int64_t channels = dims[-1].raw();
  return [=](Call& call) {
    const T* patches = call.in<T>(0);
    T* y = call.out<T>(0);
    for_slabs(window, channels, [&](int64_t image, Span slab) {
      window.clear(image, channels, slab, y);
      window.for_lines(image * window.output_pixels(), (image + 1) * window.output_pixels(), [&](const auto& line) {
        for (int64_t column = line.columns.begin; column < line.columns.end; ++column) {
          window.for_taps(line, column, [&](int64_t tap, int64_t pixel) {
            const T* from = patches + ((line.first_pixel + column) * window.taps() + tap) * channels;
            for (int64_t c = slab.begin; c < slab.end; ++c) y[pixel * channels + c] += from[c];
          });
        }
      });
    });
  };
}

void infer_unfold(Infer& c) {
  const Dims kernel = c.sizes(1);
  const Dims image = spatial_dims(c.input(0));
  Dims positions = window_positions(c, c.input(2) ? unknown_dims(image.size()) : image, kernel);
  if (c.input(2)) {
    positions = c.sizes(2);
    require(positions.size() == kernel.size(), "positions is ", positions, ", but the kernel is ", kernel);
  }
  c.set(0, Dims{c.input(0).dim(0)}.append(positions).append({kernel.product(), c.input(0).dim(-1)}));
}

void infer_fold(Infer& c) {
  const Dims kernel = c.sizes(1);
  const Dims image = c.sizes(2);
  window_positions(c, unknown_dims(image.size()), kernel);
  const Dims patches = c.dims(0, "patches", image.size() + 3);
  same(patches[-2], kernel.product(), "the taps of the patches and of the kernel");
  for (const Dim size : image) require(!size.known() || size.raw() >= 0, "the image would have the sizes ", image);
  c.set(0, Dims{patches[0]}.append(image).append({patches[-1]}));
}

Values col2im(Rule& r) {
  const Value image = r.input(1);
  const Value block = r.input(2);
  const int64_t axes = image.count();
  window_positions(r, unknown_dims(axes), unknown_dims(block.count()));
  const auto setting = [&](const char* name, int64_t count, int64_t fallback) {
    return ints(r.attribute_or(name, Ints(count, fallback)));
  };
  const Value pads = setting("pads", 2 * axes, 0);
  const Value padded = image + slice(pads, 0, 0, axes) + slice(pads, 0, axes, 2 * axes);
  const Value positions = (padded - (block - 1) * setting("dilations", axes, 1) - 1) / setting("strides", axes, 1) + 1;

  const Value x = r.input(0);
  const Value taps = reduce("ReduceProd", block, {0}, true);
  const Value channels = shape_of(x, 1, 2) / taps;
  const Value columns = reshape(x, concat({shape_of(x, 0, 1), channels, taps, shape_of(x, 2)}));
  const Value patches =
      reshape(transpose(columns, {0, 3, 2, 1}), concat({shape_of(x, 0, 1), positions, taps, channels}));
  return to_channels_first(emit("ai.tenon.Fold", {patches, block, image}, r.attributes()), static_cast<int>(axes) + 2);
}

Op window_copy_schema(const Pack& pack, const char* name, const char* input) {
  return with_window(pack.op("ai.tenon", name, 1))
      .optional<Ints>("output_padding")
      .input(input, "T")
      .input("kernel", DType::int64)
      .output("Y", "T")
      .type("T", numbers);
}

}  // namespace

void unfold(const Window& window, Span pixels, const std::byte* x, int64_t pixel_stride, int64_t length,
            std::byte* patches, int64_t patch_stride) {
  const WindowAxis axis = window.columns();
  const bool adjacent = axis.dilation == 1 && pixel_stride == length;
  const int64_t row_bytes = axis.size * length;
  window.for_lines(pixels.begin, pixels.end, [&](const Window::Line& line) {
    for (int64_t row = 0; row < window.row_taps(); ++row) {
      const int64_t width = line.sources[row] < 0 ? 0 : axis.input;
      const std::byte* input = x + (line.image_start + std::max<int64_t>(line.sources[row], 0)) * pixel_stride;
      std::byte* to = patches + row * row_bytes;
      for (int64_t column = line.columns.begin; column < line.columns.end; ++column, to += patch_stride) {
        const int64_t first = axis.source(column);
        if (adjacent && first >= 0 && first + axis.size <= width) {
          copy_bytes(input + first * length, row_bytes, to);
          continue;
        }
        std::memset(to, 0, row_bytes);
        const Span inside = axis.taps_within(column, 0, width);
        for (int64_t tap = inside.begin; tap < inside.end; ++tap) {
          copy_bytes(input + axis.source(column, tap) * pixel_stride, length, to + tap * length);
        }
      }
    }
    patches += line.columns.size() * patch_stride;
  });
}

TENON_OPS(pack) {
  window_copy_schema(pack, "Unfold", "X")
      .doc("The windows of X [N, ..., C], as [N, positions..., taps, C].")
      .input("positions", DType::int64, param::optional)
      .shape(infer_unfold)
      .gradient([](Gradient& g) {
        g.set(0, emit("ai.tenon.Fold", {g.output_grad(0), g.input(1), shape_of(g.input(0), 1, -1)}, g.attributes()));
      })
      .kernel(numbers, prepare_unfold);

  window_copy_schema(pack, "Fold", "patches")
      .doc("Adds up windows [N, positions..., taps, C] into an image of that size.")
      .input("size", DType::int64)
      .traits(trait::widens_ints)
      .shape(infer_fold)
      .gradient([](Gradient& g) {
        g.set(0, emit("ai.tenon.Unfold", {g.output_grad(0), g.input(1), shape_of(g.input(0), 1, -2)}, g.attributes()));
      })
      .kernel<float, double, int64_t>([](Prepare& p, auto type) { return prepare_fold(p, type); });

  pack.op("Col2Im", 18)
      .doc("Adds up blocks [N, C * block, positions] into an image.")
      .input("input", "T")
      .input("image_shape", DType::int64)
      .input("block_shape", DType::int64)
      .output("output", "T")
      .type("T", numbers)
      .optional<Ints>("strides")
      .optional<Ints>("dilations")
      .optional<Ints>("pads")
      .expansion(col2im)
      .example("[2, 8, 6], [2]{3, 4}, [2]{2, 2}");
}

}  // namespace tenon
