// The text of the kernels. A program is a file of kernels/ with T standing for one element type.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tenon/sdk/dtype.hpp"

namespace tenon::gpu {

struct Parameter {
  enum class Kind { pointer, fault, int32, int64, float64, structure };

  Kind kind;
  std::string name;
};

/// What stands after KERNEL in a file.
struct KernelSource {
  std::string name;
  std::string_view file;
  std::vector<Parameter> parameters;
  size_t parameters_end;  ///< the place in the file of the closing parenthesis
};

const std::vector<KernelSource>& kernel_sources();

enum class Dialect { cuda, opencl };

/// The whole source of a program. `type` is float32, float64 or int64. In OpenCL, which cannot point into a buffer
/// from the host, each kernel gets more parameters: an offset in bytes for each of its pointers.
std::string program_source(std::string_view file, DType type, Dialect dialect);

}  // namespace tenon::gpu
