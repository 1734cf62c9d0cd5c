// An example of one node, taken apart so that it can be varied. docs/checking-a-pack.md has the notation.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tenon/sdk/dtype.hpp"
#include "tenon/sdk/shape.hpp"

namespace tenon::checking {

/// With both ends.
struct Range {
  double low;
  double high;
};

inline Range default_range(DType dtype) { return {floats.contains(dtype) ? -1.0 : 0.0, 1}; }

struct Operand {
  bool is_present = false;
  std::optional<DType> dtype;
  Shape shape;
  std::optional<std::vector<double>> elements;  ///< of a constant
  std::optional<Range> range;
};

struct Example {
  /// Bad notation is an error.
  static Example read(std::string_view notation);

  std::string notation() const;
  /// " <axis = 1>", or nothing.
  std::string attribute_list() const;

  std::vector<Operand> operands;
  std::optional<size_t> outputs;
  std::map<std::string, std::string> attributes;  ///< by name: what follows it, such as "= [1, 2]"
};

/// Such an example is a whole graph, and no Example.
inline bool is_graph(std::string_view notation) { return notation.starts_with('('); }

}  // namespace tenon::checking
