// DFT and STFT. The last axis holds a real number, or the two parts of a complex one.
#include "plugins/common/index_arithmetic.hpp"
#include "plugins/math/fft.hpp"
#include "plugins/math/lines.hpp"
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

/// Keeps the square of a position within 64 bits.
constexpr int64_t max_length = int64_t{1} << 31;

int signal_axis(int64_t axis, int rank) {
  require(normalize_axis(axis, rank) < rank - 1, "axis ", axis, " holds the parts of the numbers, and not a signal");
  return normalize_axis(axis, rank);
}

struct Transform {
  explicit Transform(const Signature& s)
      : inverse(s.attribute<bool>("inverse")),
        onesided(s.attribute<bool>("onesided")),
        axis(signal_axis(s.input(2) ? s.value(2).scalar<int64_t>() : -2, s.input(0).rank())),
        length(s.input(0).dim(axis)) {
    if (inverse && onesided) length = (length - 1) * 2;
    if (s.input(1)) length = s.has_value(1) ? s.value(1).scalar<int64_t>() : Dim();
    require(!length.known() || (length.raw() > 0 && length.raw() < max_length), "the transform's length is ", length,
            ", but it must be positive and below ", max_length);
  }

  bool inverse;
  bool onesided;
  int axis;
  Dim length;
};

void dft_shape(Infer& c) {
  Dims dims = c.input(0).dims();
  c.set(0, unknown_dims(dims.size()));
  const Transform t(c);
  require(!differs(dims[-1], 1) || !differs(dims[-1], 2), "the input has the shape ", dims,
          ", but its last size must be 1 or 2");
  require(!t.onesided || t.inverse || dims[-1] != 2, "onesided needs a real input, but its shape is ", dims);
  dims[t.axis] = t.onesided && !t.inverse ? t.length / 2 + 1 : t.length;
  dims[-1] = t.onesided && t.inverse ? 1 : 2;
  c.set(0, dims);
}

/// The spectrum of a real signal of even length, whose second half mirrors its first.
template <class T>
Run prepare_real_dft(Prepare& p, const Lines& lines, int64_t length, int64_t results) {
  const auto fft = std::make_shared<const RealFft>(length);
  const int64_t work_size = fft->work_size() + length / 2 + 1;
  const auto work = p.scratch<Fft::Complex>(work_size * thread_count());
  return [=](Call& call) {
    parallel_for(lines.count(), lines.grain(16), [&](int64_t begin, int64_t end, int thread) {
      Fft::Complex* data = work(call) + thread * work_size;
      Fft::Complex* bins = data + fft->work_size();
      auto* samples = reinterpret_cast<double*>(data);
      for (int64_t line = begin; line < end; ++line) {
        const T* x = call.in<T>(0) + lines.start(line);
        for (int64_t i = 0; i < length; ++i) samples[i] = i < lines.length ? x[i * lines.stride] : 0;
        fft->run(data, bins);
        T* y = call.out<T>(0) + 2 * lines.start(line, results);
        for (int64_t i = 0; i < results; ++i, y += 2 * lines.stride) {
          const Fft::Complex bin = 2 * i <= length ? bins[i] : std::conj(bins[length - i]);
          y[0] = static_cast<T>(bin.real());
          y[1] = static_cast<T>(bin.imag());
        }
      }
    });
  };
}

// The inverse is the forward transform between two conjugations.
template <class T>
Run prepare_dft(Prepare& p) {
  const Transform t(p);
  const int64_t length = t.length.raw();
  const Shape shape = p.input(0).shape();
  const Lines lines(shape.slice(0, shape.size() - 1), t.axis);
  const int64_t parts_in = shape[-1];
  const int64_t parts_out = p.output(0).size(-1);
  const int64_t results = p.output(0).size(t.axis);
  if (parts_in == 1 && !t.inverse && length % 2 == 0) return prepare_real_dft<T>(p, lines, length, results);
  const bool mirrored = t.onesided && t.inverse;
  const int64_t given = std::min(lines.length, mirrored ? length / 2 + 1 : length);
  const double sign = t.inverse ? -1 : 1;
  const double scale = t.inverse ? 1 / static_cast<double>(length) : 1;
  const auto fft = std::make_shared<const Fft>(length);
  const auto work = p.scratch<Fft::Complex>(fft->work_size() * thread_count());

  return [=](Call& call) {
    parallel_for(lines.count(), lines.grain(32), [&](int64_t begin, int64_t end, int thread) {
      Fft::Complex* data = work(call) + thread * fft->work_size();
      for (int64_t line = begin; line < end; ++line) {
        std::fill_n(data, length, 0);
        const T* x = call.in<T>(0) + lines.start(line) * parts_in;
        for (int64_t i = 0; i < given; ++i, x += lines.stride * parts_in) {
          data[i] = {x[0], parts_in == 2 ? sign * x[1] : 0};
          if (mirrored && i > 0) data[length - i] = std::conj(data[i]);
        }
        const Fft::Complex* bins = fft->run(data);
        T* y = call.out<T>(0) + lines.start(line, results) * parts_out;
        for (int64_t i = 0; i < results; ++i, y += lines.stride * parts_out) {
          y[0] = static_cast<T>(scale * bins[i].real());
          if (parts_out == 2) y[1] = static_cast<T>(sign * scale * bins[i].imag());
        }
      }
    });
  };
}

/// An int64 scalar.
Value as_index(Value x) { return reshape(cast(x, DType::int64), ints({})); }
Value size_along(Value x, Value axis) { return emit("Gather", {shape_of(x), axis}); }
Value range(Value limit, Value step = scalar(DType::int64, 1)) {
  return emit("Range", {scalar(DType::int64, 0), limit, step});
}

/// How often each bin of a one-sided spectrum appears in the whole one, shaped to broadcast against it.
Value bin_multiplicities(Value spectrum, Value axis, Value length) {
  const Value bins = range(size_along(spectrum, axis));
  const Value paired = emit("And", {bins > 0, bins * 2 < length});
  const Value rank = as_index(shape_of(shape_of(spectrum)));
  const Value shape = where(equal(range(rank), emit("Mod", {axis, rank})), -1, scalar(DType::int64, 1));
  return reshape(cast(paired, spectrum.dtype()) + 1, shape);
}

// A linear map's gradient is its adjoint, which here is the opposite transform up to a factor.
void dft_gradient(Gradient& g) {
  const Value x = g.input(0);
  const bool inverse = g.attribute<bool>("inverse");
  const bool onesided = g.attribute<bool>("onesided");
  const Value axis = g.input(2) ? as_index(g.input(2)) : scalar(DType::int64, -2);
  const Value length = g.input(1) ? as_index(g.input(1)) : size_along(inverse ? g.output(0) : x, axis);
  const Value dy = cast(g.output_grad(0), working_type(x.dtype()));

  Value dx = emit("DFT", {dy, length, axis}, {{"inverse", !inverse}, {"onesided", onesided && inverse}});
  dx = inverse ? dx / cast(length, dx.dtype()) : dx * cast(length, dx.dtype());
  if (onesided && inverse) dx = dx * bin_multiplicities(dx, axis, length);
  // Undoes the padding or cutting of the signal, and drops the imaginary part for a real one.
  const Value growth = shape_of(x) - shape_of(dx);
  g.set(0, reshape(cast(emit("Pad", {dx, concat({growth * 0, growth})}), x.dtype()), shape_of(x)));
}

Op define_dft(const Pack& pack, int since) {
  return pack.op("DFT", since)
      .doc("The discrete Fourier transform along an axis, or its inverse.")
      .type("T1", floats)
      .input("input", "T1")
      .input("dft_length", index_types, param::optional)
      .output("output", "T1")
      .attribute("inverse", 0)
      .attribute("onesided", 0);
}

Values expand_stft(Rule& r) {
  Value signal = r.input(0);
  const Value window = r.input(2);
  require(constant_number(r.input(1)).value_or(1) > 0, "frame_step is ", constant_number(r.input(1)).value_or(1),
          ", but it must be positive");
  // PyTorch leaves out the last axis of a real signal.
  if (signal.has_rank() && signal.rank() == 2) signal = unsqueeze(signal, {2});
  if (signal.has_rank())
    require(signal.rank() == 3, "signal has the shape ", signal.dims(), ", but rank 2 or 3 is expected");
  const Value usual_length = window ? shape_of(window) : shape_of(signal, 1, 2);
  const Value frame_length = as_index(r.input(3) ? r.input(3) : usual_length);
  const Value gap = emit("ai.tenon.CheckRange", {as_index(r.input(1)) - 1, scalar(DType::int64, max_length)},
                         {{"what", "frame_step - 1"}});
  const Value starts = range(as_index(shape_of(signal, 1, 2)) - frame_length + 1, gap + 1);
  const Value positions = unsqueeze(starts, {1}) + range(frame_length);
  // Rounded products can cancel in a faint bin, whose phase a vocoder then computes as atan(0 / 0).
  const DType exact = window ? DType::float64 : signal.dtype();
  Value frames = emit("Gather", {cast(signal, exact), positions}, {{"axis", 1}});
  if (window) frames = frames * reshape(cast(window, exact), concat({unsqueeze(frame_length, {0}), ints({1})}));
  return cast(emit("DFT", {frames}, {{"onesided", r.attribute<bool>("onesided")}}), signal.dtype());
}

}  // namespace

TENON_OPS(pack) {
  define_dft(pack, 17)
      .attribute("axis", 1)
      .expansion([](Rule& r) {
        const Value axis = constant(DType::int64, {}, Ints{r.attribute<int64_t>("axis")});
        return emit("DFT", {r.input(0), r.input(1), axis}, r.attributes({"axis"}));
      })
      .example("[2, 12, 1]");
  define_dft(pack, 20)
      .input("axis", DType::int64, param::optional)
      .shape(dft_shape)
      .gradient(dft_gradient)
      .kernel(DType::float32, prepare_dft<float>)
      .kernel(DType::float64, prepare_dft<double>)
      .example("[2, 12, 2]");

  pack.op("STFT", 17)
      .doc("The Fourier transforms of a signal's windowed frames.")
      .type("T1", floats)
      .type("T2", index_types)
      .input("signal", "T1")
      .input("frame_step", "T2")
      .input("window", "T1", param::optional | param::setting)
      .input("frame_length", "T2", param::optional)
      .output("output", "T1")
      .attribute("onesided", 1)
      .expansion(expand_stft)
      .example("[2, 24, 1], []{4}, [8]");
}

}  // namespace tenon
