// Windows and mel filters for spectrograms.
#include <cmath>
#include <numbers>

#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

DType output_dtype(const AttributeReader& node) {
  const auto dtype = node.attribute<DType>("output_datatype");
  require(numbers.contains(dtype), "output_datatype is ", dtype, ", but one of ", numbers, " is expected");
  return dtype;
}

/// w = a0 - a1 cos(t) + a2 cos(2 t), where t makes one turn over the window. `alpha` and `beta` replace a0 and a1.
Op define_window(const Op& op, const char* doc, double a0, double a1, double a2) {
  return op.doc(doc)
      .type("T1", DType::int32 | DType::int64)
      .input("size", "T1")
      .output("output", numbers)
      .attribute("output_datatype", DType::float32)
      .attribute("periodic", 1)
      .expansion([=](Rule& r) {
        const Value size = reshape(cast(r.input(0), DType::float64), ints({}));
        const Value positions = emit("Range", {scalar(DType::float64, 0), size, scalar(DType::float64, 1)});
        const Value t = positions * (2 * std::numbers::pi) / (r.attribute<bool>("periodic") ? size : size - 1);
        const Value window = r.attribute_or("alpha", a0) - r.attribute_or("beta", a1) * emit("Cos", {t});
        return cast(window + a2 * emit("Cos", {2 * t}), output_dtype(r));
      });
}

void mel_shape(Infer& c) {
  c.set_dtype(0, output_dtype(c));
  c.set(0, unknown_dims(2));
  const auto bands = c.value(0).scalar<int64_t>();
  const auto length = c.value(1).scalar<int64_t>();
  require(bands >= 0 && length > 0, "num_mel_bins and dft_length must be positive, but are ", bands, " and ", length);
  c.set(0, {length / 2 + 1, bands});
}

double to_mel(double hertz) { return 2595 * std::log10(1 + hertz / 700); }
double to_hertz(double mel) { return 700 * (std::pow(10, mel / 2595) - 1); }

void mel_weights(Call& call) {
  const TensorView y = call.output(0);
  const int64_t bins = y.size(0);
  const int64_t bands = y.size(1);
  const auto rate = call.input(2).scalar<double>();
  const auto low = call.input(3).scalar<double>();
  const auto high = call.input(4).scalar<double>();
  require(rate > 0 && 0 <= low && low <= high,
          "sample_rate must be positive and the edges in order from 0, but they are ", rate, ", ", low, " and ", high);
  // Band i is a triangle over the bins corner(i) to corner(i + 2).
  const auto corner = [&](int64_t i) {
    const double mel =
        to_mel(low) + (to_mel(high) - to_mel(low)) / static_cast<double>(bands + 2) * static_cast<double>(i);
    return std::floor((call.input(1).scalar<double>() + 1) * to_hertz(mel) / rate);
  };
  require(corner(bands + 1) <= bins, "upper_edge_hertz is ", high, ", which is beyond half the sample rate of ", rate);

  for (int64_t band = 0; band < bands; ++band) {
    const double left = corner(band);
    const double peak = corner(band + 1);
    const double right = corner(band + 2);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const auto at = static_cast<double>(bin);
      double weight = at == peak ? 1 : 0;
      if (left < at && at < peak) weight = (at - left) / (peak - left);
      if (peak < at && at < right) weight = (right - at) / (right - peak);
      store_as(y.dtype(), &weight, 1, y.raw() + (bin * bands + band) * size_of(y.dtype()));
    }
  }
}

}  // namespace

TENON_OPS(pack) {
  define_window(pack.op("HannWindow", 17), "Hann's window.", 0.5, 0.5, 0);
  define_window(pack.op("HammingWindow", 17), "Hamming's window.", 25.0 / 46, 21.0 / 46, 0);
  define_window(pack.op("HammingWindow", 29), "Hamming's window, alpha - beta cos(t).", 0, 0, 0)
      .attribute("alpha", 0.54F)
      .attribute("beta", 0.46F);
  define_window(pack.op("BlackmanWindow", 17), "Blackman's window.", 0.42, 0.5, 0.08);

  pack.op("MelWeightMatrix", 17)
      .doc("The matrix of triangular filters that takes a one-sided spectrum to the mel scale.")
      .type("T1", DType::int32 | DType::int64)
      .type("T2", floats)
      .input("num_mel_bins", "T1")
      .input("dft_length", "T1")
      .input("sample_rate", "T1")
      .input("lower_edge_hertz", "T2", param::setting)
      .input("upper_edge_hertz", "T2", param::setting)
      .output("output", numbers)
      .attribute("output_datatype", DType::float32)
      .shape(mel_shape)
      .gradient(zero_gradient)
      .kernel(DType::int32 | DType::int64, mel_weights)
      .example("[]{4}, []{16}, []{8000}, []{0}, []{4000}");
}

}  // namespace tenon
