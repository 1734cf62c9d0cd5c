// What the fused products of bytes, ai.tenon.QuantizedMatMul and ai.tenon.QuantizedConv, have in common.
#pragma once

#include "plugins/quantized/integers/product.hpp"
#include "tenon/pack.hpp"

namespace tenon {

/// Refuses zero points or scales, if present, unless there is one, or one for each of `count` columns.
void expect_one_or(TypeView x, const char* name, Dim count);

/// The only element of zero points, or 0 if they are absent.
int32_t only_zero_point(TensorView x);

/// The schema of such an op: A, a packed B, the epilogue, a_zero_point and scale.
Op fused_byte_schema(const Pack& pack, const char* name);

/// It comes first in a shape rule, which ends where it asks for a rank that is not known yet.
void infer_fused_type(const Infer& c);
/// Gives the output these dims, and checks all inputs but A.
void infer_fused_dims(const Infer& c, const ByteShape& shape, const Dims& dims);

/// The kernel of such an op. Without a window, each row of A is one of the product.
Run prepare_fused_bytes(const Prepare& p, const ByteShape& shape, std::optional<Window> window = std::nullopt);

/// Such an op for an unfused one, whose inputs are a, b and their zero points.
Value start_byte_fusion(const char* op, const Node& node, Value packed, const Attributes& attributes);

}  // namespace tenon
