// The operands of the fused attention ops: their dims, and where each head's matrix lies.
#pragma once

#include <array>

#include "plugins/common/product.hpp"
#include "tenon/pack.hpp"

namespace tenon::fused {

/// The first four are the inputs. A gradient has the layout of its operand.
enum Operand { query, key, value, mask, result, operand_count };
inline constexpr const char* order_names[] = {"q_perm", "k_perm", "v_perm", nullptr, "y_perm"};
/// GroupedAttention's first further input.
inline constexpr int extent_input = 4;

/// Starts a schema with the inputs and attributes that the ops share.
Op attention_schema(const Pack& pack, const char* name);
/// The forward kernel.
Run prepare_attention(Prepare& p);

/// Transposing the stored operand by this gives [..., length, width]. The width stays last.
Ints order_of(const AttributeReader& node, int operand, int rank);

/// The dims of the operands in logical order, after broadcasting.
std::array<Dims, operand_count> full_dims(const Signature& s);
Dims stored_dims(const Signature& s, int operand);

/// Where the matrix of each head lies in a tensor.
struct Layout {
  int64_t offset(int64_t head, int64_t row = 0) const {
    int64_t at = row * row_stride;
    head /= groups;
    for (int axis = heads.size() - 1; axis >= 0; --axis) {
      at += head % heads[axis] * strides[axis];
      head /= heads[axis];
    }
    return at;
  }
  Matrix<float> matrix(const float* data, int64_t head, int64_t row = 0) const {
    return {data + offset(head, row), row_stride};
  }

  Shape heads;
  Strides strides;
  int64_t row_stride = 0;
  int64_t groups = 1;  ///< so many neighbouring heads of the queries share one of these
};

/// The sizes and layouts of a prepared node.
struct Operands {
  /// `y` is the result, or its gradient.
  Operands(const Prepare& p, TypeView y);

  /// Of a tensor that is stored as that operand is.
  Layout layout_of(const Prepare& p, Operand operand, TypeView tensor) const;

  Shape leading;  ///< the axes before the matrices
  int64_t heads, queries, keys, width, value_width;
  Layout layouts[operand_count];
};

}  // namespace tenon::fused
