// Where PyTorch's parameters are in a file, whose exporter renames, transposes and reorders them.
#pragma once

#include "frontend/tuning/network.hpp"

namespace tenon::tuning {

struct Parameter {
  /// It may share its initializer's elements.
  Tensor taken_from(const Tensor& stored) const;
  /// The inverse, into elements that the caller owns.
  void put(const Tensor& given, const Tensor& stored) const;

  std::string name;
  std::string initializer;
  Shape shape;
  bool is_transposed = false;
  Ints blocks = {0};      ///< it is this many equal runs of the initializer's elements, which start there
  bool is_traced = true;  ///< otherwise it is the initializer as it is, under the file's name
};

/// At least one for each float initializer.
std::vector<Parameter> find_parameters(const Network& network);

}  // namespace tenon::tuning
