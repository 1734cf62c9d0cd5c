// The inputs on which an op is checked.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "frontend/check/example.hpp"
#include "tenon/packs.hpp"

namespace tenon::checking {

using Random = std::mt19937_64;

/// A model, with a tensor for each of its inputs.
struct Sample {
  std::string label;  ///< the example, with its element types
  Model model;
  std::vector<Tensor> inputs;
  std::vector<bool> is_setting;  ///< by input: it has no gradient
  std::string attributes;        ///< as the example lists them
};

/// A tensor of float32 or float64, with data.
inline bool is_real(const Tensor& tensor) {
  return tensor.has_shape() && tensor.has_value() && (DType::float32 | DType::float64).contains(tensor.dtype());
}

/// A copy in which each element is multiplied by a call of `factor`. Any tensor that is not real stays as it is.
Tensor scaled(const Tensor& tensor, const std::function<double()>& factor);
/// Other values, which an op that takes the first mostly takes too.
std::vector<Tensor> halved(std::vector<Tensor> tensors);

/// The element type that an operand gets when `tried` picks the kernel.
DType type_of(const Operand& operand, const OpInfo& op, const Parameter& parameter, DType tried);

/// The outputs of a node whose example does not say how many.
size_t required_outputs(const OpInfo& op);

/// Uniform in [low, high]; for integers, from the floor of the one to that of the other.
Tensor random_tensor(DType dtype, const Shape& shape, Random& random, double low = -1, double high = 1);

/// The types that may pick the op's kernel, float32 first.
std::vector<DType> types_to_try(const OpInfo& op);

/// An example with `dtype` as the type that picks the kernel. Bad notation is an error.
Sample make_sample(const OpInfo& op, const std::string& example, DType dtype);

/// Examples that follow from the schema alone, and of which the op may refuse any. Each inner list has one set of
/// shapes, with ever narrower ranges of values. The `large` ones are worth two threads to most kernels.
std::vector<std::vector<std::string>> guess_examples(const OpInfo& op, bool large);

}  // namespace tenon::checking
