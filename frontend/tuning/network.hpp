// A model's main graph, indexed for following values from node to node.
#pragma once

#include "tenon/outline.hpp"

namespace tenon::tuning {

using Names = std::vector<std::string>;

class Network {
 public:
  Network(const Model& source, const SessionOptions& options);
  Network(const Network&) = delete;

  /// Null for an input or an initializer.
  const NodeOutline* producer(const std::string& value) const;
  /// Once per use. The graph's output counts as a null one.
  std::vector<const NodeOutline*> readers(const std::string& value) const;
  /// Null unless one node is all that needs the value.
  const NodeOutline* only_reader(const std::string& value) const;
  /// Its names before the export.
  Names aliases(const std::string& initializer) const;

  const Model model;
  const std::vector<NodeOutline> nodes;
  const Tensors initializers;

 private:
  std::map<std::string, Names> aliases_;
  std::map<std::string, const NodeOutline*> producers_;
  std::multimap<std::string, const NodeOutline*> readers_;
};

/// "" if absent.
std::string input_of(const NodeOutline& node, size_t i);
int64_t integer_of(const NodeOutline& node, const char* attribute, int64_t otherwise = 0);
bool is_one_of(const NodeOutline* node, std::initializer_list<std::string_view> ops);

/// Whether a path of modules, such as "layers.0.q_proj", ends in those of `tail`.
bool ends_in_modules(const std::string& path, const std::string& tail);

/// A copy of a matrix with its axes swapped.
Tensor transposed(const Tensor& matrix);

}  // namespace tenon::tuning
