// The products of a model in which one side is a weight, however exporters and quantizers spell them.
#pragma once

#include "frontend/tuning/network.hpp"

namespace tenon::tuning {

struct LinearLayer {
  std::string module;  ///< in the framework: "model.layers.0.self_attn.q_proj"
  std::string weight;  ///< the initializer
  std::string input;
  std::string output;
  Names input_quantization;  ///< the scale and the zero point, if the input is codes
  Names output_quantization;
  DType dtype = DType::float32;  ///< of the two, as floats
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t first_output = 0;  ///< among `all_outputs`, if the product joins several modules
  int64_t all_outputs = 0;
  double factor = 1;
  bool has_bias = false;
  bool transposes_input = false;
  bool is_stored_by_outputs = false;  ///< as [outputs, inputs]
  bool is_plain = false;              ///< the weight is floats, and nothing else reads it on its way to the product

  bool is_part() const { return outputs < all_outputs; }
};

/// In the graph's order. A product that joins several modules is followed by them.
std::vector<LinearLayer> find_linear_layers(const Network& network);

/// The products of a module, whose path may have more or fewer leading parts than the model's.
std::vector<LinearLayer> layers_of(const std::string& module, const std::vector<LinearLayer>& layers);

/// Adds whatever nodes turn the layer's input into rows of floats. Their names start with `prefix`.
std::string float_input(ModelEditor& editor, const LinearLayer& layer, const std::string& prefix);

/// Adds the nodes of x W', for a weight [outputs, inputs]. The result is called `name`.
std::string add_product(ModelEditor& editor, const std::string& x, const std::string& weight, const std::string& name);

/// A float32 value in that type.
std::string cast_to(ModelEditor& editor, const std::string& value, DType dtype, const std::string& name);

/// As torch.nn.Linear draws its parameters: uniform within 1 / sqrt(inputs). The numbers depend on the name.
Tensor fresh_parameter(const Shape& shape, int64_t inputs, const std::string& name, uint64_t seed);

}  // namespace tenon::tuning
