// Sampling an image at computed points: GridSample and AffineGrid.
#include <cmath>
#include <numeric>

#include "plugins/common/derivatives.hpp"
#include "plugins/common/images.hpp"
#include "plugins/common/index_arithmetic.hpp"

namespace tenon {
namespace {

/// Samples that are worth a thread.
constexpr int64_t sample_grain = 2048;

/// The parameter of Keys's cubic filter.
constexpr double cubic_a = -0.75;

/// The pixels that a sample reads along each axis.
int filter_width(const AttributeReader& node) {
  const auto mode = node.attribute<std::string_view>("mode");
  return mode == "nearest" ? 1 : mode == "linear" ? 2 : 4;
}

/// A pixel that a sample reads, with its weight and that weight's derivative by one coordinate.
struct Tap {
  int64_t pixel;
  double weight;
  double slope;
};

/// A coordinate in pixels, and its derivative by the grid's.
struct Coordinate {
  double value;
  double slope = 1;
};

/// Turns a point of the grid into the pixels around it. The conventions at edges and ties are PyTorch's.
class Sampler {
 public:
  explicit Sampler(const Prepare& p)
      : image_(p.input(0).shape().slice(2)),
        align_corners_(p.attribute<bool>("align_corners")),
        in_pixels_(p.attribute<bool>("in_pixels")) {
    const auto padding = p.attribute<std::string_view>("padding_mode");
    width_ = filter_width(p);
    clamps_ = padding != "zeros";
    reflects_ = padding == "reflection";
  }

  int rank() const { return image_.size(); }
  int64_t max_taps() const { return Shape::filled(rank(), width_).product(); }

  /// Lists the taps of a point, whose coordinates start with the last axis. Slopes are by coordinate `by`.
  template <class T>
  int64_t taps(const T* point, int by, Tap* found) const {
    found[0] = {0, 1, 1};
    int64_t count = 1;
    for (int axis = 0; axis < rank(); ++axis) {
      const int coordinate = rank() - 1 - axis;
      Tap line[4];
      const int length = taps_along(point[coordinate], image_[axis], line);
      for (int64_t i = count * length - 1; i >= 0; --i) {
        const Tap outer = found[i / length];
        const Tap inner = line[i % length];
        found[i] = {outer.pixel * image_[axis] + inner.pixel, outer.weight * inner.weight,
                    outer.slope * (coordinate == by ? inner.slope : inner.weight)};
      }
      count *= length;
    }
    return count;
  }

 private:
  Coordinate to_pixels(double x, double size) const {
    if (in_pixels_) return {x};
    const double half = (align_corners_ ? size - 1 : size) / 2;
    return {x * half + (size - 1) / 2, half};
  }

  Coordinate padded(Coordinate x, double size) const {
    const double span = align_corners_ ? size - 1 : size;
    if (reflects_ && span > 0) {
      const double edge = align_corners_ ? 0 : -0.5;
      const double offset = std::fmod(std::abs(x.value - edge), 2 * span);
      const bool mirrored = (x.value < edge) != (offset >= span);
      x = {edge + (offset < span ? offset : 2 * span - offset), mirrored ? -x.slope : x.slope};
    }
    if (!clamps_ || (x.value > 0 && x.value < size - 1)) return x;
    return {x.value > 0 ? size - 1 : 0, 0};
  }

  /// The weight at a signed distance from the point, and its derivative by the point.
  Coordinate filter(double offset) const {
    constexpr double a = cubic_a;
    const double d = std::abs(offset);
    const double sign = offset > 0 ? -1 : 1;
    if (width_ == 1) return {1, 0};
    if (width_ == 2) return {1 - d, -sign};
    if (d <= 1) return {((a + 2) * d - (a + 3)) * d * d + 1, sign * (3 * (a + 2) * d - 2 * (a + 3)) * d};
    return {a * (d - 1) * (d - 2) * (d - 2), sign * a * (3 * d - 4) * (d - 2)};
  }

  int taps_along(double given, int64_t length, Tap* found) const {
    const auto size = static_cast<double>(length);
    const bool cubic = width_ == 4;
    // The cubic filter pads each tap, and the others pad the point.
    const Coordinate x = cubic ? to_pixels(given, size) : padded(to_pixels(given, size), size);
    const double first = width_ == 1 ? std::nearbyint(x.value) : std::floor(x.value) - (cubic ? 1 : 0);
    int count = 0;
    for (int i = 0; i < width_; ++i) {
      const double pixel = cubic ? padded({first + i}, size).value : first + i;
      const Coordinate weight = filter(first + i - x.value);
      if (pixel >= 0 && pixel < size)
        found[count++] = {static_cast<int64_t>(pixel), weight.value, weight.slope * x.slope};
    }
    return count;
  }

  Shape image_;
  bool align_corners_, in_pixels_, clamps_, reflects_;
  int width_;
};

/// What the forward and backward kernels share.
struct Sampling {
  explicit Sampling(Prepare& p)
      : sampler(p),
        images(p.input(0).size(0)),
        channels(p.input(0).size(1)),
        pixels(p.input(0).shape().product(2)),
        points(p.input(1).shape().product(1, sampler.rank() + 1)),
        scratch(p.scratch<Tap>(thread_count() * sampler.max_taps())) {}

  Tap* taps_of(const Call& call, int thread) const { return scratch(call) + thread * sampler.max_taps(); }

  Sampler sampler;
  int64_t images, channels, pixels, points;
  Scratch<Tap> scratch;
};

template <class T>
void sample(const Sampling& s, const Call& call) {
  const T* x = call.in<T>(0);
  const T* grid = call.in<T>(1);
  T* y = call.out<T>(0);
  parallel_for(s.images * s.points, ceil_div(sample_grain, s.channels), [&](int64_t begin, int64_t end, int thread) {
    Tap* taps = s.taps_of(call, thread);
    for (int64_t point = begin; point < end; ++point) {
      const int64_t count = s.sampler.taps(grid + point * s.sampler.rank(), 0, taps);
      const int64_t first = point / s.points * s.channels;
      for (int64_t plane = first; plane < first + s.channels; ++plane) {
        double sum = 0;
        for (int64_t i = 0; i < count; ++i) sum += taps[i].weight * x[plane * s.pixels + taps[i].pixel];
        y[plane * s.points + point % s.points] = static_cast<T>(sum);
      }
    }
  });
}

/// Adds one point's share to whichever of dx and dgrid is present.
template <class T>
void sample_backward(const Sampling& s, const Call& call, int64_t point, Tap* taps) {
  const int rank = s.sampler.rank();
  const T* x = call.in<T>(0);
  const T* dy = call.in<T>(2) + point % s.points;
  T* dx = call.out<T>(0);
  T* dgrid = call.out<T>(1);
  const int64_t first = point / s.points * s.channels;
  for (int by = 0; by < (dgrid != nullptr ? rank : 1); ++by) {
    const int64_t count = s.sampler.taps(call.in<T>(1) + point * rank, by, taps);
    double sum = 0;
    for (int64_t plane = first; plane < first + s.channels; ++plane) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = plane * s.pixels + taps[i].pixel;
        if (by == 0 && dx != nullptr) dx[at] += static_cast<T>(taps[i].weight * dy[plane * s.points]);
        sum += taps[i].slope * x[at] * dy[plane * s.points];
      }
    }
    if (dgrid != nullptr) dgrid[point * rank + by] = static_cast<T>(sum);
  }
}

template <class T>
void sample_gradients(const Sampling& s, const Call& call) {
  if (call.output(0)) std::fill_n(call.out<T>(0), call.output(0).count(), T{0});
  parallel_for(s.images, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t point = begin * s.points; point < end * s.points; ++point) {
      sample_backward<T>(s, call, point, s.taps_of(call, thread));
    }
  });
}

/// What Sampler does, in other ops. Second derivatives are taken of this.
class SampleFormula {
 public:
  explicit SampleFormula(const Node& node)
      : width_(filter_width(node)),
        padding_(node.attribute<std::string_view>("padding_mode")),
        align_corners_(node.attribute<bool>("align_corners")),
        in_pixels_(node.attribute<bool>("in_pixels")) {}

  /// Inner values have the axes [image, channel, point], and then one for the taps along each axis of the image.
  Value operator()(Value x, Value grid) const {
    const int rank = (x.has_rank() ? x : grid).rank() - 2;
    Ints tap_axes(rank);
    std::iota(tap_axes.begin(), tap_axes.end(), 3);
    const Value points = unsqueeze(merge_axes(grid, 1, -1), {1});
    Value pixels = scalar(DType::int64, 0);
    Value weights = scalar(x.dtype(), 1);
    for (int axis = 0; axis < rank; ++axis) {
      const Value length = axis_size(x, 2 + axis);
      const Value given = unsqueeze(gather(points, scalar(DType::int64, rank - 1 - axis), 3), tap_axes);
      const auto [pixel, weight] = taps_along(given, cast(length, x.dtype()), rank - 1 - axis);
      pixels = pixels * length + cast(pixel, DType::int64);
      weights = weights * weight;
    }
    const Value planes = concat({shape_of(x, 0, 2), ints({1})});
    const Value read = emit("GatherElements", {merge_axes(x, 2), expand(merge_axes(pixels, 2), planes)}, {{"axis", 2}});
    const Value terms = reshape(read, concat({shape_of(x, 0, 2), shape_of(pixels, 2)})) * weights;
    return reshape(reduce("ReduceSum", terms, tap_axes), concat({shape_of(x, 0, 2), shape_of(grid, 1, -1)}));
  }

 private:
  Value span(Value size) const { return align_corners_ ? size - 1 : size; }

  Value padded(Value x, Value size) const {
    if (padding_ == "zeros") return x;
    if (padding_ == "reflection") {
      const double edge = align_corners_ ? 0 : -0.5;
      const Value period = 2 * emit("Max", {span(size), scalar(size.dtype(), 1)});
      const Value offset = emit("Mod", {where(x < edge, edge - x, x - edge), period}, {{"fmod", 1}});
      x = edge + where(offset < period / 2, offset, period - offset);
    }
    return where(x > 0, where(x < size - 1, x, size - 1), 0);
  }

  Value filter(Value offset) const {
    constexpr double a = cubic_a;
    const Value d = where(offset > 0, offset, -offset);
    if (width_ == 1) return scalar(offset.dtype(), 1);
    if (width_ == 2) return 1 - d;
    return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2));
  }

  /// The pixels and their weights, on an axis that `trailing` more follow. One outside becomes pixel 0, with weight 0.
  std::pair<Value, Value> taps_along(Value given, Value size, int trailing) const {
    const bool cubic = width_ == 4;
    const Value unpadded = in_pixels_ ? given : (given * span(size) + (size - 1)) / 2;
    const Value x = cubic ? unpadded : padded(unpadded, size);
    const Value first = width_ == 1 ? emit("Round", {x}) : emit("Floor", {x}) - (cubic ? 1 : 0);
    const Value taps = first + along_axis(cast(iota(ints({width_})), x.dtype()), trailing);
    const Value pixel = cubic ? padded(taps, size) : taps;
    const Value inside = emit("And", {pixel >= 0, pixel < size});
    return {where(inside, pixel, 0), where(inside, filter(taps - x), 0)};
  }

  int width_;
  std::string_view padding_;
  bool align_corners_, in_pixels_;
};

void sample_second_gradient(Gradient& g) {
  const Formula forward = [formula = SampleFormula(g)](const Values& operands) {
    return formula(operands[0], operands[1]);
  };
  differentiate_as(g, [&](const Values& inputs) { return gradients_of(forward, {inputs[0], inputs[1]}, inputs[2]); });
}

Dims sampled_dims(const Infer& c) {
  const int rank = c.input(c.input(0).has_rank() ? 0 : 1).rank();
  require(rank >= 3, "X has rank ", rank, ", but needs a batch axis, a channel axis and at least one more");
  const Dims x = c.dims(0, "X", rank);
  const Dims grid = c.dims(1, "grid", rank);
  require(!differs(grid[-1], rank - 2), "grid has the shape ", grid, ", but its points need ", rank - 2,
          " coordinates");
  return Dims{same(x[0], grid[0], "the batch sizes of X and grid"), x[1]}.append(grid.slice(1, rank - 1));
}

Op with_sampling_settings(Op op) {
  return op.choice("padding_mode", {"zeros", "border", "reflection"}).attribute("align_corners", 0);
}

Op sample_schema(const Pack& pack, const char* name) {
  return with_sampling_settings(pack.op("ai.tenon", name, 1))
      .input("X", "T")
      .input("grid", "T")
      .type("T", floats)
      .choice("mode", {"linear", "nearest", "cubic"})
      .attribute("in_pixels", 0);
}

Values grid_sample(Rule& r) {
  const DType dtype = r.input(0).dtype();
  const bool narrow = bits_of(dtype) <= 16 || dtype == DType::float32;
  const DType wide = narrow && r.input(1).dtype() != DType::float64 ? DType::float32 : DType::float64;
  return cast(emit("ai.tenon.Sample", {cast(r.input(0), wide), cast(r.input(1), wide)}, r.attributes()), dtype);
}

/// Opset 16 called the modes bilinear and bicubic.
Values legacy_grid_sample(Rule& r) {
  const auto mode = r.attribute<std::string_view>("mode");
  Attributes attributes = r.attributes({"mode"});
  attributes.emplace_back("mode", mode.starts_with("bi") ? mode.substr(2) : mode);
  return emit("GridSample", r.inputs(), attributes);
}

Op grid_sample_schema(const Pack& pack, int since) {
  return with_sampling_settings(pack.op("GridSample", since))
      .doc("Interpolates X at the points of a grid, whose coordinates span the image from -1 to 1.")
      .input("X", "T1")
      .input("grid", "T2")
      .output("Y", "T1")
      .type("T1", numbers | DType::boolean)
      .type("T2", floats)
      .example("[2, 3, 4, 5], [2, 3, 2, 2]");
}

/// The coordinates in [-1, 1] of the pixels along an axis. A single pixel is at 0.
Value pixel_centers(Value length, DType dtype, bool align_corners) {
  const Value indices = emit("Range", {scalar(DType::int64, 0), length, scalar(DType::int64, 1)});
  const Value span = align_corners ? emit("Max", {length - 1, scalar(DType::int64, 1)}) : length;
  return cast(cast(2 * indices - (length - 1), DType::float64) / cast(span, DType::float64), dtype);
}

/// grid = theta[:, :, -1] + the sum over the axes of their coordinate times their column of theta.
Values affine_grid(Rule& r) {
  const Value theta = r.input(0);
  const Value size = r.input(1);
  const int64_t rank = size.dim(0).known() ? size.size(0) - 2 : theta.size(1);
  require(rank == 2 || rank == 3, "size has ", rank + 2, " elements, but 4 or 5 are expected");
  require(!differs(theta.dims(), {Dim(), rank, rank + 1}), "theta has the shape ", theta.dims(), ", but [N, ", rank,
          ", ", rank + 1, "] is expected");
  const Value spread = concat({slice(size, 0, 0, 1), ints(Ints(rank, 1)), ints({rank})});
  const auto column = [&](int64_t index) { return reshape(slice(theta, 2, index, index + 1), spread); };

  Value grid = column(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Value length = emit("Gather", {size, scalar(DType::int64, static_cast<double>(axis + 2))});
    const Value centers = pixel_centers(length, theta.dtype(), r.attribute<bool>("align_corners"));
    grid = grid + along_axis(centers, static_cast<int>(rank - axis)) * column(rank - 1 - axis);
  }
  return grid;
}

}  // namespace

TENON_OPS(pack) {
  sample_schema(pack, "Sample")
      .doc("GridSample on one element type. With in_pixels, the grid holds pixel indices.")
      .output("Y", "T")
      .shape([](Infer& c) { c.set(0, sampled_dims(c)); })
      .gradient([](Gradient& g) {
        const Values found = emit(2, "ai.tenon.SampleGrad", g.inputs().append(g.output_grad(0)), g.attributes());
        g.set(0, found[0]);
        g.set(1, found[1]);
      })
      .kernel<float, double>([](Prepare& p, auto type) -> Run {
        return [sampling = Sampling(p)](Call& call) { sample<decltype(type)>(sampling, call); };
      });

  sample_schema(pack, "SampleGrad")
      .doc("The gradients of Sample.")
      .input("dY", "T")
      .output("dX", "T", param::optional)
      .output("dgrid", "T", param::optional)
      .shape([](Infer& c) {
        c.expect(2, "dY", sampled_dims(c));
        c.set(0, c.input(0).dims());
        c.set(1, c.input(1).dims());
      })
      .gradient(sample_second_gradient)
      .kernel<float, double>([](Prepare& p, auto type) -> Run {
        return [sampling = Sampling(p)](Call& call) { sample_gradients<decltype(type)>(sampling, call); };
      });

  grid_sample_schema(pack, 20).choice("mode", {"linear", "nearest", "cubic"}).expansion(grid_sample);
  grid_sample_schema(pack, 16).choice("mode", {"bilinear", "nearest", "bicubic"}).expansion(legacy_grid_sample);

  pack.op("AffineGrid", 20)
      .doc("The grid for GridSample that applies a batch of affine maps.")
      .input("theta", "T1")
      .input("size", DType::int64)
      .output("grid", "T1")
      .type("T1", floats)
      .attribute("align_corners", 0)
      .expansion(affine_grid)
      .example("[2, 2, 3], [4]{2, 1, 3, 4}");
}

}  // namespace tenon
