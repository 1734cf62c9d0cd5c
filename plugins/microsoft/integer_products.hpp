// Products of 8-bit integers whose results are floats.
#pragma once

#include "plugins/microsoft/schema.hpp"

namespace tenon {

/// (codes - zero_point) * scale, where the zero point may be absent.
struct Quantized {
  Value codes;
  Value scale;
  Value zero_point;
};

/// Refuses a matrix's scale and zero point, unless each is one number or has one for each column.
void expect_per_column(const Quantized& matrix, std::string_view name);

/// In float32, or a wider type of the scales.
Value scaled_product(const Quantized& a, const Quantized& b);

}  // namespace tenon
