// Matching the caller's arrays to a graph's inputs, and handing results back.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "tenon/tensor.hpp"

namespace tenon {

/// Refuses an array that is none of the inputs, and names the nearest.
void refuse_unknown(const Tensors& given, std::initializer_list<const std::vector<ValueInfo>*> known);

/// The array for an input; its absence is an error.
const Tensor& feed_for(const Tensors& given, const std::string& name);

/// The same, but an input of an optional type may be left out, and is then empty.
const Tensor& feed_for(const Tensors& given, const std::string& name, const Tensor& type);

/// Warns, once, when inputs give one of the file's symbols two sizes. Exporters reuse symbols, so it is no error.
class SymbolCheck {
 public:
  explicit SymbolCheck(const std::vector<ValueInfo>& inputs);
  void operator()(std::span<const Tensor* const> feeds) const;

 private:
  struct Axis {
    size_t input;
    int axis;
  };
  struct Pair {
    Axis first;
    Axis second;
    std::string description;
  };

  std::vector<Pair> pairs_;
  mutable std::atomic<bool> warned_ = false;
};

/// Copies whatever results share their data, so that the caller may write to them.
void make_exclusive(std::vector<Tensor>& results);
Tensors exclusive(Tensors results);

Tensors name_results(const std::vector<ValueInfo>& outputs, std::vector<Tensor> results);

}  // namespace tenon
