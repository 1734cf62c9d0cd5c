// A direction's weights as the forward pass reads them.
#pragma once

#include "plugins/common/product.hpp"
#include "plugins/rnn/schedule.hpp"

namespace tenon {

/// One matrix of `depth` rows for each gate, each packed for the right side of a product.
template <class T>
struct GateMatrices {
  static int64_t padded(int64_t columns) { return round_up(columns, unit_granule()); }

  T* panels(int gate, int64_t column) const { return data + (gate * padded(columns) + column) * depth; }
  /// The columns from a multiple of unit_granule() on.
  Matrix<T> operator()(int gate, int64_t column) const { return Matrix<T>::from_packed(panels(gate, column)); }

  /// Packs some columns of a gate's matrix, with zeros for those that it lacks.
  void pack(int gate, const Matrix<T>& matrix, Interval some) const {
    const int64_t count = some.below(columns).size();
    if (count == 0) return;
    T* first = panels(gate, some.begin);
    pack_matrix({matrix.at(0, some.begin), matrix.row_stride, matrix.column_stride}, depth, count, first, bf16);
    std::fill(first + packed_size(depth, count), first + depth * padded(count), T{0});
  }

  T* data;
  int64_t depth;
  int64_t columns;
  bool bf16;
};

/// The transposes of W and R, and then a bias for each slot of the gates.
template <class T>
struct ForwardWeights {
  /// They take this many rows of padded(hidden) elements.
  static Dim rows(const Cell& cell, Dim inputs, Dim hidden) {
    return (inputs + hidden) * cell.gates() + cell.gate_slots();
  }
  static int64_t size(const Layer& layer) {
    return (rows(layer.cell, layer.inputs, layer.hidden) * GateMatrices<T>::padded(layer.hidden)).raw();
  }

  ForwardWeights(const Cell& cell, int64_t inputs, int64_t hidden, T* data)
      : cell(cell),
        input{data, inputs, hidden, cell.bf16},
        recurrent{input.panels(cell.gates(), 0), hidden, hidden, cell.bf16},
        biases{recurrent.panels(cell.gates(), 0), GateMatrices<T>::padded(hidden)} {}

  /// Packs some units of a gate from ONNX's tensors, of which b may be null.
  void pack(const T* w, const T* r, const T* b, int direction, int gate, Interval units) const {
    const int64_t hidden = recurrent.depth;
    const int64_t first_row = (direction * cell.gates() + gate) * hidden;
    input.pack(gate, {w + first_row * input.depth, 1, input.depth}, units);
    recurrent.pack(gate, {r + first_row * hidden, 1, hidden}, units);

    T* input_bias = biases[gate];
    T* recurrent_bias = biases[cell.recurrence(gate).slot];
    std::fill(input_bias + units.begin, input_bias + units.end, T{0});
    std::fill(recurrent_bias + units.begin, recurrent_bias + units.end, T{0});
    if (b == nullptr) return;
    const T* given = b + (2 * direction * cell.gates() + gate) * hidden;
    for (int64_t u = units.begin; u < std::min(units.end, hidden); ++u) {
      input_bias[u] = given[u];
      recurrent_bias[u] += given[cell.gates() * hidden + u];
    }
  }

  const Cell& cell;
  GateMatrices<T> input;
  GateMatrices<T> recurrent;
  Rows<T> biases;
};

}  // namespace tenon
