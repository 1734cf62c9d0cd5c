// State between calls: inputs that take what an output gave in the call before.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"
#include "tenon/setting.hpp"

namespace tenon {

struct Carried {
  /// What an axis starts as: a number, the size of an axis of an input that is fed, or neither, if nothing tells.
  struct Size {
    std::optional<int64_t> fixed;
    std::string input;
    int axis = 0;
  };

  /// Zeros; nothing if a size is not known from these feeds.
  std::optional<Tensor> initial(const Tensors& feeds) const;
  /// The same, but that is an error.
  Tensor required_initial(const Tensors& feeds) const;
  /// The shape that a call with these feeds needs of a state that now has `shape`.
  Shape needed_shape(Shape shape, const Tensors& feeds) const;
  /// Refuses a value that does not fit the input.
  void check(const Tensor& value) const;

  ValueInfo input;
  std::string output;
  std::vector<Size> sizes;
  /// If the output is the input with more appended, and nothing else reads the input: the node that joins them.
  const ir::Node* join = nullptr;
};

/// Reads {input: output}, where a `*` in both stands for the same text. `lowered` has the source's inputs and outputs.
std::vector<Carried> find_carried(const Setting& pairs, const std::vector<ValueInfo>& inputs,
                                  const std::vector<ValueInfo>& outputs, const ir::Graph& lowered,
                                  const Registry& registry);

/// Those that are not carried.
std::vector<ValueInfo> fed_inputs(std::vector<ValueInfo> inputs, const std::vector<Carried>& carried);

/// A copy of the first elements along each axis.
Tensor leading_part(const Tensor& whole, const Shape& shape);
/// The same, at the start of a larger tensor whose other elements are not set.
Tensor leading_part(const Tensor& whole, const Shape& shape, const Shape& room);

}  // namespace tenon
