#include "frontend/check/compare.hpp"

#include <algorithm>
#include <cmath>

#include "frontend/data/formats.hpp"

namespace tenon {

void require_close(const std::string& name, const Tensor& got, const Tensor& wanted, Tolerance tolerance) {
  if (got.is_none() && wanted.is_none()) return;
  if (got.is_sequence() && wanted.is_sequence()) {
    require(got.count() == wanted.count(), name, " has ", got.count(), " items; expected ", wanted.count());
    for (int64_t i = 0; i < got.count(); ++i)
      require_close(text(name, ".", i), got.items()[i], wanted.items()[i], tolerance);
    return;
  }
  require(got.has_shape() && wanted.has_shape() && got.dtype() == wanted.dtype() && got.shape() == wanted.shape(), name,
          " is ", got, "; expected ", wanted);
  if (got.dtype() == DType::string) {
    const std::vector<std::string_view> items = got.strings();
    const std::vector<std::string_view> expected = wanted.strings();
    const auto [item, other] = std::ranges::mismatch(items, expected);
    if (item != items.end())
      fail(name, " is '", *item, "' at element ", item - items.begin(), "; expected '", *other, "'");
    return;
  }
  if (!floats.contains(got.dtype())) {
    const std::string_view bytes = bytes_of(got);
    const int64_t at = std::ranges::mismatch(bytes, bytes_of(wanted)).in1 - bytes.begin();
    return require(at == std::ssize(bytes), name, " differs at element ", at / size_of(got.dtype()));
  }
  // Two steps of bfloat16, as in ONNX's runner.
  if (got.dtype() == DType::bfloat16) tolerance.relative = std::max(tolerance.relative, 0x1p-6);
  const std::vector<double> a = got.to_vector<double>();
  const std::vector<double> b = wanted.to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) {
    const bool close = std::isfinite(b[i])
                           ? std::abs(a[i] - b[i]) <= tolerance.absolute + tolerance.relative * std::abs(b[i])
                           : a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]));
    require(close, name, " is ", a[i], " at element ", i, "; expected ", b[i]);
  }
}

double distance(const Tensor& a, const Tensor& b) {
  if (!a.has_shape() || !b.has_shape() || a.dtype() == DType::string) return 0;
  if (a.shape() != b.shape()) return HUGE_VAL;
  if (!floats.contains(a.dtype())) return bytes_of(a) == bytes_of(b) ? 0 : HUGE_VAL;
  const std::vector<double> xs = a.to_vector<double>();
  const std::vector<double> ys = b.to_vector<double>();
  double largest = 0;
  for (size_t i = 0; i < xs.size(); ++i) {
    if (xs[i] == ys[i] || (std::isnan(xs[i]) && std::isnan(ys[i]))) continue;
    largest = std::max(largest, std::isfinite(xs[i] - ys[i]) ? std::abs(xs[i] - ys[i]) : HUGE_VAL);
  }
  return largest;
}

Tolerance rounding_of(const Tensor& wanted, const std::vector<Tensor>& inputs) {
  const bool has_float32 = std::ranges::find(inputs, DType::float32, &Tensor::dtype) != inputs.end();
  const DType dtype = wanted.dtype() == DType::float64 && has_float32 ? DType::float32 : wanted.dtype();
  const double relative = dtype == DType::float64 ? 1e-9 : dtype == DType::float32 ? 1e-4 : 3e-2;
  // The error of a sum grows with its terms, for which the largest element stands.
  double largest = 1;
  if (wanted.has_shape() && floats.contains(dtype)) {
    for (const double element : wanted.to_vector<double>()) {
      if (std::isfinite(element)) largest = std::max(largest, std::abs(element));
    }
  }
  return {relative, relative * largest};
}

}  // namespace tenon
