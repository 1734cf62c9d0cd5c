// What the fused products, ai.tenon.FusedMatMul and ai.tenon.QuantizedMatMul, do to a result before they store it.
#pragma once

#include "plugins/common/product.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// The positions of its inputs, which follow the two matrices.
inline constexpr int bias_input = 2;
inline constexpr int residual_input = 3;

/// Adds those inputs and the attribute `activation` to a schema.
Op with_epilogue(const Op& op);

/// Gives output 0 these dims, and checks the epilogue's inputs against them.
void set_product_dims(const Infer& c, const Dims& dims);

/// Lets the output take the residual's memory, and returns the activation.
Activation prepare_epilogue(const Prepare& p);

}  // namespace tenon
