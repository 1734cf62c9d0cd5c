#include "frontend/train/finite.hpp"

#include <cmath>

namespace tenon {
namespace {

bool is_finite(const Tensor& tensor) {
  if (!floats.contains(tensor.dtype())) return true;
  constexpr int64_t block = 1024;
  double numbers[block];
  for (int64_t first = 0; first < tensor.count(); first += block) {
    const int64_t count = std::min(block, tensor.count() - first);
    load_as(tensor.dtype(), tensor.raw() + first * size_of(tensor.dtype()), count, numbers);
    if (!std::all_of(numbers, numbers + count, [](double number) { return std::isfinite(number); })) return false;
  }
  return true;
}

}  // namespace

Tensors finite_state(const TrainingSession& session) {
  Tensors state = session.state();
  for (const WeightInfo& initializer : session.initializers()) {
    const auto held = state.find("initializer/" + initializer.value.name);
    const DType stored = initializer.value.type.dtype();
    if (held == state.end() || held->second.dtype() == stored) continue;
    require(is_finite(held->second.converted(stored)), "'", initializer.value.name, "' is not finite in ", stored,
            ", so nothing is saved");
  }
  for (const auto& [name, tensor] : state) {
    require(is_finite(tensor), "'", name, "' is not finite, so nothing is saved");
  }
  return state;
}

}  // namespace tenon
