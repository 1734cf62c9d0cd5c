#include "core/train/initial_values.hpp"

#include <cmath>
#include <functional>
#include <numbers>

#include "core/support/hash.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

Tensor initial_values(const Setting& entry, const std::string& name, const Tensor& type, uint64_t seed) {
  const bool is_bare = entry.kind == Setting::Kind::scalar;
  if (!is_bare && !entry["type"]) entry.refuse("the key 'type' is missing");
  const Setting& kind = is_bare ? entry : entry["type"];
  std::vector<std::string> keys = {"type"};
  const auto argument = [&](const char* key, double fallback) {
    keys.emplace_back(key);
    return !is_bare && entry[key] ? entry[key].as_real() : fallback;
  };

  for (const char letter : name) seed = mix(seed, static_cast<uint8_t>(letter));
  const auto unit = [seed](int64_t i) { return static_cast<double>(mix(seed, i) >> 11) * 0x1p-53; };
  const auto uniform = [&](double low, double high) {
    if (low > high) entry.refuse(text("low is ", low, ", which is above high, ", high));
    return [=](int64_t i) { return low + (high - low) * unit(i); };
  };
  // The first axis counts outputs and the second inputs. Each entry of a vector is an output, and has as many inputs.
  const Shape& shape = type.shape();
  const auto fan_in = static_cast<double>(shape.size() > 1 ? shape.product(1) : shape.product());
  const auto fan_out = static_cast<double>(shape.product(0, 1) * shape.product(2));

  std::function<double(int64_t)> draw;
  const std::string method = lowercase(kind.as_string());
  if (method == "uniform") {
    const double low = argument("low", 0);
    draw = uniform(low, argument("high", 1));
  } else if (method == "normal") {
    draw = [&unit, mean = argument("mean", 0), deviation = argument("std", 1)](int64_t i) {
      return mean +
             deviation * std::sqrt(-2 * std::log(1 - unit(2 * i))) * std::cos(2 * std::numbers::pi * unit(2 * i + 1));
    };
  } else if (method == "xavier") {
    const double bound = argument("gain", 1) * std::sqrt(6 / (fan_in + fan_out));
    draw = uniform(-bound, bound);
  } else if (method == "kaiming") {
    const double slope = argument("a", 0);
    const double bound = std::sqrt(6 / ((1 + slope * slope) * fan_in));
    draw = uniform(-bound, bound);
  } else if (method == "constant") {
    draw = [value = argument("value", 0)](int64_t) { return value; };
  } else {
    kind.refuse("'" + kind.text + "' is not known" +
                suggest(method, {"uniform", "normal", "xavier", "kaiming", "constant"}));
  }
  if (!is_bare) entry.allow_only(keys);

  Tensor made(DType::float64, shape);
  for (int64_t i = 0; i < made.count(); ++i) made.data<double>()[i] = draw(i);
  return made.converted(type.dtype());
}

}  // namespace tenon
