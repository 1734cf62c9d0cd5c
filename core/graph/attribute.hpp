#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tenon/tensor.hpp"

// The C interface's opaque types are the bases of the core's own.
struct TenonBody {};
struct TenonValue {};
struct TenonNode {};

namespace tenon::ir {

class Graph;
struct Value;

/// A graph attribute. Its graph is closed: each outer value that it reads is one of graph->captures.
struct Body : TenonBody {
  std::shared_ptr<Graph> graph;
  std::vector<Value*> captured;  ///< the outer value behind each capture
};

/// A node's attribute, a schema's default or a pack's option. Only the field for its type is set.
struct Attribute {
  static Attribute from_abi(const TenonAttribute& given);
  static Attribute integer(std::string name, int64_t number);

  /// Fills the fields of `out` that its size covers, pointing into this object.
  void to_abi(TenonAttribute& out) const;
  std::vector<std::string> strings() const;
  void add_string(std::string_view item);
  /// Names that start with two underscores annotate a node of any op.
  bool is_annotation() const { return name.starts_with("__"); }

  std::string name;
  int32_t type = 0;  ///< TENON_ATTRIBUTE_*
  Ints ints;
  std::vector<double> floats;
  std::string chars;  ///< one string, or several that each end in NUL
  std::shared_ptr<const Tensor> tensor;
  Body body;
};

/// Graph attributes are equal only if they are the same object.
bool operator==(const Attribute& a, const Attribute& b);

/// "int", "floats"
const char* attribute_type_name(int32_t type);

/// The value, as a user would write it.
std::string to_text(const Attribute& attribute);

}  // namespace tenon::ir
