// A low-rank adapter, and PEFT's files of it.
#pragma once

#include <filesystem>

#include "frontend/tuning/network.hpp"

namespace tenon::tuning {

/// Adds scale B A to a module's weight.
struct LowRank {
  int64_t rank() const { return a.shape()[0]; }

  Tensor a;  ///< float32 [rank, inputs]
  Tensor b;  ///< float32 [outputs, rank]
  double scale = 1;
};

struct Adapter {
  std::map<std::string, LowRank> modules;
  double dropout = 0;  ///< of the modules' inputs, on their way to A
  Tensors others;      ///< parameters that it replaces, as the framework has them
  Names trained;       ///< the modules among those that go on training
};

inline constexpr const char* adapter_config_file = "adapter_config.json";
inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";

Adapter read_adapter(const std::filesystem::path& folder);
void write_adapter(const std::filesystem::path& folder, const Adapter& adapter);

/// "classifier" for "classifier.bias".
inline std::string module_of_parameter(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace tenon::tuning
