// The inputs on which an op is checked. docs/writing-a-pack.md has the notation of examples.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "tenon/packs.hpp"

namespace tenon::checking {

using Random = std::mt19937_64;

/// A model, with a tensor for each of its inputs.
struct Sample {
  std::string label;  ///< the example, with its element types
  Model model;
  std::vector<Tensor> inputs;
  std::vector<bool> is_setting;  ///< by input: it has no gradient
};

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
