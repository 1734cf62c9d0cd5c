// Conversion between any two element types.
#pragma once

#include "tenon/sdk/tensor_view.hpp"

namespace tenon {

/// How a number becomes an 8-bit float.
struct Narrowing {
  enum class Exponent { up, down, nearest };

  bool saturate = true;              // out of range gives the largest number rather than NaN or infinity
  Exponent exponent = Exponent::up;  // for float8e8m0, which holds only powers of two
};

/// Floats round to nearest even. They become integers by dropping the fraction, and integers wrap around. A
/// float that an integer of under 8 bits cannot hold becomes 0.
class Converter {
 public:
  Converter(DType from, DType to, Narrowing narrowing = {});

  /// On the calling thread.
  void operator()(const void* from, int64_t count, void* to) const;
  /// On all threads.
  void operator()(TensorView from, void* to) const;

 private:
  DType from_;
  DType to_;
  Narrowing narrowing_;
  void (*direct_)(const void* from, int64_t count, void* to);  // for the pairs whose speed matters
};

/// The lowest and the highest value of an integer type of under 64 bits.
std::pair<double, double> integer_range(DType dtype);

}  // namespace tenon
