// Varying what an example leaves fixed.
#pragma once

#include <functional>

#include "frontend/check/sample.hpp"

namespace tenon::checking {

/// Of one tensor in a variation.
inline constexpr int64_t most_varied_elements = 150'000;

/// How a sample differs from the example that it was made from.
enum class Change {
  none,
  operands,  ///< which of the optional ones it has
  attributes,
  size,
  values,  ///< they are large
  misfit   ///< the op is likely to refuse it, and need not compute anything sensible if it does not
};

enum class Verdict { refused, taken_in_part, taken };

/// What becomes of the variations. Each function throws the Fault that it finds.
struct Examiner {
  /// Whether the schema and the shape rule allow it. No kernel runs.
  std::function<bool(const Example&, DType)> fits;
  /// Taken in part, if a result is not finite or the gradient is refused.
  std::function<Verdict(const Example&, DType, Change)> check;
};

/// Checks variations of an example that the op takes in each of `types`: most in the first of them. Gives the optional
/// inputs and the attributes of which the op took a variation, as input_part and attribute_part name them.
std::vector<std::string> vary(const OpInfo& op, const Example& example, const std::vector<DType>& types,
                              const Examiner& examiner);

inline std::string input_part(const Parameter& input) { return "the optional input " + input.name; }
inline std::string attribute_part(const AttributeInfo& attribute) { return "the attribute " + attribute.name; }

}  // namespace tenon::checking
