// Values that an example does not have, and that an op may take. It is the op that says which it does.
#pragma once

#include <functional>

#include "frontend/check/example.hpp"
#include "tenon/packs.hpp"

namespace tenon::checking {

/// Other values than the example's, in ONNX's text syntax. Of each inner list, the first that the op takes will do.
std::vector<std::vector<std::string>> other_values(const AttributeInfo& attribute, const Example& example);

/// Values that an op often has to refuse.
std::vector<std::string> doubtful_values(const AttributeInfo& attribute);

/// For an input that the example leaves out: made of the sizes that it has, the likelier ones first.
std::vector<Shape> shapes_to_try(const Example& example);

/// Axes of an example's operands that have to change together, as a batch's do.
struct Extent {
  struct Axis {
    size_t operand;
    int axis;
    int64_t factor = 1;  ///< its size is this multiple of the extent's
  };

  Example resized(Example example, int64_t new_size) const;
  /// Also moves the ends of ranges that look like indices or lengths along it.
  Example resized_with_indices(const Example& example, int64_t new_size) const;

  int64_t size;  ///< in the example in which it was found
  std::vector<Axis> axes;
  std::vector<std::string> attributes;  ///< that repeat the size
};

/// The smallest such sets for which the example still `fits` once their size is doubled.
std::vector<Extent> find_extents(const Example& example, const std::function<bool(const Example&)>& fits);

}  // namespace tenon::checking
