// Resize and Upsample. Interpolation is separable, so each axis is one sparse matrix, and the gradient applies their
// transposes.
#include <cmath>
#include <numeric>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

enum ResizeInput { data_input, roi_input, scales_input, sizes_input, gradient_input };

/// Elements that are worth a thread.
constexpr int64_t resize_grain = 8192;

bool is_given(const Signature& s, ResizeInput input) { return s.input(input) && s.input(input).count() > 0; }

/// The axes that roi, scales and sizes list.
Ints listed_axes(const Signature& s) {
  const int rank = s.input(data_input).rank();
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  axes = s.attribute_or("axes", axes);
  for (int64_t& axis : axes) axis = normalize_axis(axis, rank);
  for (const int64_t axis : axes) require(std::count(axes.begin(), axes.end(), axis) == 1, "axes repeats axis ", axis);
  return axes;
}

/// The length of an axis after resizing, and the factor that maps its coordinates.
struct Target {
  Dim length;
  double scale = 1;
};

Dim to_length(double length) {
  require(length < 0x1p62, "the resized length ", length, " is too large");
  return static_cast<int64_t>(length);
}

std::vector<Target> targets_of_scales(const Signature& s, const Dims& lengths) {
  const Floats scales = s.value(scales_input).to_vector<double>();
  std::vector<Target> targets;
  for (int i = 0; i < lengths.size(); ++i) {
    require(scales[i] > 0, "scales must be positive, but is ", scales);
    Dim length = lengths[i];
    // The product is rounded to the precision of the scale, so that 10 * 0.7 is 7.
    const double exact = static_cast<double>(length.raw()) * scales[i];
    if (scales[i] != 1) length = length.known() ? to_length(exact < 0x1p24 ? static_cast<float>(exact) : exact) : Dim();
    targets.push_back({length, scales[i]});
  }
  return targets;
}

std::vector<Target> targets_of_sizes(const Signature& s, const Dims& lengths, const Dims& sizes) {
  std::vector<Target> targets;
  for (int i = 0; i < lengths.size(); ++i) {
    require(!sizes[i].known() || sizes[i].raw() >= 0, "sizes must not be negative, but is ", sizes);
    require(!(lengths[i] == 0 && differs(sizes[i], 0)), "an empty axis cannot be resized to ", sizes[i]);
    const double scale = static_cast<double>(sizes[i].raw()) / static_cast<double>(lengths[i].raw());
    targets.push_back({sizes[i], sizes[i] == lengths[i] ? 1 : scale});
  }
  const auto policy = s.attribute<std::string_view>("keep_aspect_ratio_policy");
  if (policy == "stretch") return targets;
  if (!all_known(lengths) || !all_known(sizes)) return std::vector<Target>(targets.size());

  double scale = targets[0].scale;
  for (const Target& target : targets) {
    scale = policy == "not_larger" ? std::min(scale, target.scale) : std::max(scale, target.scale);
  }
  for (int i = 0; i < lengths.size(); ++i) {
    targets[i] = {to_length(scale * static_cast<double>(lengths[i].raw()) + 0.5), scale};
  }
  return targets;
}

/// One for each of `axes`. `sizes` is what is known of that input.
std::vector<Target> targets_of(const Signature& s, const Ints& axes, const Dims& sizes) {
  const bool by_sizes = is_given(s, sizes_input);
  require(by_sizes != is_given(s, scales_input), "exactly one of scales and sizes must be given");
  const int64_t count = s.input(by_sizes ? sizes_input : scales_input).count();
  require(count == std::ssize(axes), by_sizes ? "sizes" : "scales", " has ", count, " elements for ", axes.size(),
          " axes");
  Dims lengths;
  for (const int64_t axis : axes) lengths.push_back(s.input(data_input).dim(axis));
  return by_sizes ? targets_of_sizes(s, lengths, sizes) : targets_of_scales(s, lengths);
}

Dims resized_dims(const Infer& c) {
  Dims dims = c.input(data_input).dims();
  const Ints axes = listed_axes(c);
  const auto targets = targets_of(c, axes, is_given(c, sizes_input) ? c.sizes(sizes_input) : Dims());
  for (size_t i = 0; i < axes.size(); ++i) dims[axes[i]] = targets[i].length;
  return dims;
}

/// A sparse matrix by rows. A row without entries lies outside the region of interest.
struct Matrix {
  struct Entry {
    int64_t column;
    double weight;
  };

  int64_t rows() const { return std::ssize(starts) - 1; }

  bool is_identity() const {
    for (int64_t row = 0; row < rows(); ++row) {
      if (starts[row + 1] != row + 1 || entries[row].column != row) return false;
    }
    return rows() == columns;
  }

  Matrix transposed() const {
    Matrix result{rows(), Ints(columns + 1), entries};
    for (const Entry& entry : entries) ++result.starts[entry.column + 1];
    std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
    Ints next = result.starts;
    for (int64_t row = 0; row < rows(); ++row) {
      for (int64_t i = starts[row]; i < starts[row + 1]; ++i) {
        result.entries[next[entries[i].column]++] = {row, entries[i].weight};
      }
    }
    return result;
  }

  int64_t columns;
  Ints starts = {0};
  std::vector<Entry> entries;
};

/// Makes the matrix of one axis.
class Interpolator {
 public:
  explicit Interpolator(const AttributeReader& node)
      : mode_(node.attribute<std::string_view>("mode")),
        transform_(node.attribute<std::string_view>("coordinate_transformation_mode")),
        rounding_(node.attribute<std::string_view>("nearest_mode")),
        cubic_a_(node.attribute<double>("cubic_coeff_a")),
        antialias_(node.attribute<bool>("antialias")),
        exclude_outside_(node.attribute<bool>("exclude_outside")) {
    require(!antialias_ || mode_ != "nearest", "antialias needs the mode linear or cubic");
  }

  bool crops() const { return transform_ == "tf_crop_and_resize"; }

  Matrix matrix(int64_t length, Target target, double start, double end) const {
    constexpr int64_t max_rows = 1 << 28;  // the matrix alone would take gigabytes
    require(target.length.raw() <= max_rows, "an axis would be resized to ", target.length, ", but the limit is ",
            max_rows);
    Matrix made{length};
    const auto last = static_cast<double>(length - 1);
    for (int64_t row = 0; row < target.length.raw(); ++row) {
      const double x = source(static_cast<double>(row), last + 1, target, start, end);
      if (!crops() || (x >= 0 && x <= last)) {
        if (mode_ == "nearest") {
          made.entries.push_back({static_cast<int64_t>(std::clamp(nearest(x), 0.0, last)), 1});
        } else {
          add_filter(made, x, antialias_ ? std::min(target.scale, 1.0) : 1);
        }
      }
      made.starts.push_back(std::ssize(made.entries));
    }
    return made;
  }

 private:
  /// Where output position x lies in the input.
  double source(double x, double length, Target target, double start, double end) const {
    const auto resized = static_cast<double>(target.length.raw());
    if (transform_ == "asymmetric") return x / target.scale;
    if (transform_ == "align_corners") return resized > 1 ? x * (length - 1) / (resized - 1) : 0;
    if (transform_ == "tf_half_pixel_for_nn") return (x + 0.5) / target.scale;
    if (crops()) return (resized > 1 ? std::lerp(start, end, x / (resized - 1)) : (start + end) / 2) * (length - 1);
    if (transform_ == "pytorch_half_pixel" && resized == 1) return 0;
    const double offset = transform_ == "half_pixel_symmetric" ? (length - resized / target.scale) / 2 : 0;
    return offset + (x + 0.5) / target.scale - 0.5;
  }

  double nearest(double x) const {
    // Scales have single precision: what is a whole or a half but for that must round as one.
    if (x < 0x1p20) x = static_cast<float>(x);
    if (rounding_ == "floor") return std::floor(x);
    if (rounding_ == "ceil") return std::ceil(x);
    return rounding_ == "round_prefer_floor" ? std::ceil(x - 0.5) : std::floor(x + 0.5);
  }

  /// The triangle, or Keys's cubic.
  double filter(double distance) const {
    if (mode_ == "linear") return 1 - distance;
    if (distance <= 1) return ((cubic_a_ + 2) * distance - (cubic_a_ + 3)) * distance * distance + 1;
    return cubic_a_ * (distance - 1) * (distance - 2) * (distance - 2);
  }

  /// Appends the normalized weights around x, with the filter widened by 1 / `squeeze`.
  void add_filter(Matrix& matrix, double x, double squeeze) const {
    const double reach = (mode_ == "linear" ? 1 : 2) / squeeze;
    double total = 0;
    for (auto i = static_cast<int64_t>(std::floor(x - reach)) + 1; static_cast<double>(i) < x + reach; ++i) {
      const int64_t column = std::clamp<int64_t>(i, 0, matrix.columns - 1);
      const double weight = filter(std::abs(static_cast<double>(i) - x) * squeeze);
      if (weight == 0 || (exclude_outside_ && column != i)) continue;
      matrix.entries.push_back({column, weight});
      total += weight;
    }
    for (size_t i = matrix.starts.back(); i < matrix.entries.size(); ++i) matrix.entries[i].weight /= total;
  }

  std::string_view mode_, transform_, rounding_;
  double cubic_a_;
  bool antialias_, exclude_outside_;
};

/// Multiplies the middle axis of [outer, columns, inner] by a matrix.
struct Pass {
  int64_t axis;
  Matrix matrix;
  int64_t outer = 0;
  int64_t inner = 0;
  Scratch<std::byte> result;
};

std::vector<Pass> resize_passes(const Signature& s) {
  const Ints axes = listed_axes(s);
  const auto targets = targets_of(s, axes, is_given(s, sizes_input) ? s.value(sizes_input).ints() : Dims());
  const Interpolator interpolator(s);
  Floats roi(2 * axes.size());
  if (interpolator.crops()) {
    require(is_given(s, roi_input) && s.input(roi_input).count() == std::ssize(roi),
            "tf_crop_and_resize needs a roi of ", roi.size(), " elements");
    roi = s.value(roi_input).to_vector<double>();
  }
  std::vector<Pass> passes;
  for (size_t i = 0; i < axes.size(); ++i) {
    Matrix matrix = interpolator.matrix(s.input(data_input).size(axes[i]), targets[i], roi[i], roi[axes.size() + i]);
    // The last axis is the slowest to resample, so it goes first, before the others have grown.
    if (!matrix.is_identity()) passes.insert(passes.begin(), {axes[i], std::move(matrix)});
  }
  return passes;
}

/// Calls f(entries, count, first input element of the block, first output element) for each row of each block.
template <class F>
void for_rows(const Pass& pass, const F& f) {
  const Matrix& matrix = pass.matrix;
  parallel_for(pass.outer * matrix.rows(), ceil_div(resize_grain, pass.inner + 1), [&](int64_t begin, int64_t end) {
    int64_t block = begin / matrix.rows();
    int64_t row = begin % matrix.rows();
    for (int64_t line = begin; line < end; ++line) {
      const int64_t first = matrix.starts[row];
      f(matrix.entries.data() + first, matrix.starts[row + 1] - first, block * matrix.columns * pass.inner,
        line * pass.inner);
      if (++row < matrix.rows()) continue;
      row = 0;
      ++block;
    }
  });
}

template <class T>
void interpolate(const Pass& pass, const std::byte* from, std::byte* to) {
  const int64_t inner = pass.inner;
  for_rows(pass, [&](const Matrix::Entry* entries, int64_t count, int64_t block, int64_t line) {
    T* y = reinterpret_cast<T*>(to) + line;
    if (count == 0) std::fill_n(y, inner, T{0});
    for (int64_t k = 0; k < count; ++k) {
      const T* x = reinterpret_cast<const T*>(from) + block + entries[k].column * inner;
      const auto weight = static_cast<T>(entries[k].weight);
      for (int64_t i = 0; i < inner; ++i) y[i] = k == 0 ? weight * x[i] : y[i] + weight * x[i];
    }
  });
}

/// For a matrix whose rows hold at most a single 1.
template <class T>
void select(const Pass& pass, const std::byte* from, std::byte* to) {
  for_rows(pass, [&](const Matrix::Entry* entries, int64_t count, int64_t block, int64_t line) {
    if (count == 0) return;
    const T* x = reinterpret_cast<const T*>(from) + block + entries->column * pass.inner;
    T* y = reinterpret_cast<T*>(to) + line;
    if (pass.inner == 1) {
      *y = *x;
    } else {
      std::copy_n(x, pass.inner, y);
    }
  });
}

/// Gives `value` to the positions that lie outside along the pass's axis.
void extrapolate(const Pass& pass, TensorView y, double value) {
  const int64_t size = size_of(y.dtype());
  const int64_t inner = y.shape().product(static_cast<int>(pass.axis) + 1);
  uint64_t element = 0;
  store_as(y.dtype(), &value, 1, &element);
  for (int64_t line = 0; line < y.count() / inner; ++line) {
    const int64_t row = line % pass.matrix.rows();
    if (pass.matrix.starts[row] != pass.matrix.starts[row + 1]) continue;
    for (int64_t i = 0; i < inner; ++i) std::memcpy(y.raw() + (line * inner + i) * size, &element, size);
  }
}

Run prepare_resize(Prepare& p) {
  const bool backward = static_cast<bool>(p.input(gradient_input));
  const int source = backward ? gradient_input : data_input;
  std::vector<Pass> passes = resize_passes(p);
  if (passes.empty()) {
    p.view(0, source);
    return {};
  }
  if (backward) std::reverse(passes.begin(), passes.end());

  const DType dtype = p.input(source).dtype();
  Shape shape = p.input(source).shape();
  for (Pass& pass : passes) {
    if (backward) pass.matrix = pass.matrix.transposed();
    shape[pass.axis] = pass.matrix.rows();
    pass.outer = shape.product(0, static_cast<int>(pass.axis));
    pass.inner = shape.product(static_cast<int>(pass.axis) + 1);
    if (&pass != &passes.back()) pass.result = p.scratch<std::byte>(shape.product() * size_of(dtype));
  }

  auto* apply = dtype == DType::float32 ? interpolate<float> : interpolate<double>;
  if (!backward && p.attribute<std::string_view>("mode") == "nearest") {
    dispatch_size(dtype, [&](auto zero) { apply = select<decltype(zero)>; });
  }
  const bool extrapolates = !backward && Interpolator(p).crops();
  return [=, passes = std::move(passes)](Call& call) {
    const std::byte* from = call.input(source).raw();
    for (const Pass& pass : passes) {
      std::byte* to = &pass == &passes.back() ? call.output(0).raw() : pass.result(call);
      apply(pass, from, to);
      from = to;
    }
    if (!extrapolates) return;
    for (const Pass& pass : passes) extrapolate(pass, call.output(0), call.attribute<double>("extrapolation_value"));
  };
}

/// Integers are interpolated as floats, then rounded and saturated.
Values interpolate_integers(Rule& r) {
  const DType dtype = r.input(0).dtype();
  if (floats.contains(dtype) || r.attribute<std::string_view>("mode") == "nearest") return {};
  require(integers.contains(dtype), "a tensor of ", dtype, " can only be resized in the mode nearest");
  Values inputs = r.inputs();
  inputs[0] = cast(inputs[0], DType::float64);
  const Value y = emit("Round", {emit("Resize", inputs, r.attributes())});
  const bool is_signed = signed_ints.contains(dtype);
  const double limit = std::ldexp(1, bits_of(dtype) - (is_signed ? 1 : 0));
  const Value lowest = scalar(DType::float64, is_signed ? -limit : 0);
  return cast(emit("Clip", {y, lowest, scalar(DType::float64, std::nextafter(limit, 0))}), dtype);
}

void resize_gradient(Gradient& g) {
  const Values inputs{g.input(data_input), g.input(roi_input), g.input(scales_input), g.input(sizes_input),
                      g.output_grad(0)};
  g.set(data_input, emit("ai.tenon.ResizeGrad", inputs, g.attributes()));
  g.zero(roi_input);
  g.zero(scales_input);
}

// The gradient is linear in dY, and its adjoint resizes again.
void resize_second_gradient(Gradient& g) {
  const Values inputs{g.output_grad(0), g.input(roi_input), g.input(scales_input), g.input(sizes_input)};
  g.set(gradient_input, emit("Resize", inputs, g.attributes({"extrapolation_value"})));
  g.zero(roi_input);
  g.zero(scales_input);
}

/// Before opset 11, coordinates were divided by the scale and rounded down.
Values legacy_resize(Rule& r, Value scales) {
  const auto mode = r.attribute<std::string_view>("mode");
  return emit("Resize", {r.input(0), Value(), scales},
              {{"mode", mode == "bilinear" ? "linear" : mode},
               {"coordinate_transformation_mode", "asymmetric"},
               {"nearest_mode", "floor"}});
}

Op legacy_schema(const Pack& pack, const char* name, int since) {
  return pack.op(name, since)
      .doc("Resize with asymmetric coordinates that round down.")
      .input("X", "T")
      .output("Y", "T")
      .type("T", numbers | DType::boolean)
      .choice("mode", {"nearest", "linear", "bilinear"});
}

Op with_resize_settings(Op op) {
  return op.input("roi", floats, param::optional | param::setting)
      .input("scales", floats, param::optional | param::setting)
      .input("sizes", DType::int64, param::optional)
      .choice("mode", {"nearest", "linear", "cubic"})
      .choice("coordinate_transformation_mode",
              {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
               "tf_crop_and_resize", "tf_half_pixel_for_nn"})
      .choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})
      .choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"})
      .optional<Ints>("axes")
      .attribute("antialias", 0)
      .attribute("cubic_coeff_a", -0.75F)
      .attribute("exclude_outside", 0)
      .attribute("extrapolation_value", 0.0F);
}

}  // namespace

TENON_OPS(pack) {
  with_resize_settings(pack.op("Resize", 11).input("X", "T"))
      .doc("Resamples X to other sizes by nearest, linear or cubic interpolation.")
      .output("Y", "T")
      .type("T", numbers | DType::boolean)
      .simplify(interpolate_integers)
      .shape([](Infer& c) {
        c.set(0, unknown_dims(c.input(data_input).rank()));  // stays if the sizes are not known yet
        c.set(0, resized_dims(c));
      })
      .gradient(resize_gradient)
      .kernel(integers | DType::boolean | DType::float32 | DType::float64, prepare_resize)
      .example(R"([2, 3, 4, 5], _, [4]{1, 1, 1.5, 2} <mode = "linear">)");

  with_resize_settings(pack.op("ai.tenon", "ResizeGrad", 1).input("X", "T", param::shape_only))
      .doc("The gradient of Resize.")
      .input("dY", "T")
      .output("dX", "T")
      .type("T", floats)
      .shape([](Infer& c) {
        like_input(c);
        c.expect(gradient_input, "dY", resized_dims(c));
      })
      .gradient(resize_second_gradient)
      .kernel(DType::float32 | DType::float64, prepare_resize);

  for (const Op op : {legacy_schema(pack, "Resize", 10), legacy_schema(pack, "Upsample", 9)}) {
    op.input("scales", floats, param::setting).expansion([](Rule& r) { return legacy_resize(r, r.input(1)); });
  }
  legacy_schema(pack, "Upsample", 7)
      .required<Floats>("scales")
      .expansion([](Rule& r) {
        const auto scales = r.attribute<Floats>("scales");
        return legacy_resize(r, constant(DType::float32, {std::ssize(scales)}, scales));
      })
      .example("[2, 3] <scales = [1.0, 2.0]>");
  legacy_schema(pack, "Upsample", 1)
      .required<float>("height_scale")
      .required<float>("width_scale")
      .expansion([](Rule& r) {
        const Floats scales{1, 1, r.attribute<double>("height_scale"), r.attribute<double>("width_scale")};
        return legacy_resize(r, constant(DType::float32, {4}, scales));
      })
      .example("[1, 2, 3, 4] <height_scale = 2.0, width_scale = 2.0>");
}

}  // namespace tenon
