#include "frontend/tuning/network.hpp"

#include <cstring>

namespace tenon::tuning {

Network::Network(const Model& source, const SessionOptions& options)
    : model(source),
      nodes(nodes_of(source)),
      initializers(initializer_data(source)),
      aliases_(aliases_of(source, options)) {
  for (const NodeOutline& node : nodes) {
    for (const std::string& input : node.inputs) readers_.emplace(input, &node);
    for (const std::string& output : node.outputs) producers_[output] = &node;
  }
  for (const std::string& output : output_names(source)) readers_.emplace(output, nullptr);
  producers_.erase("");
}

const NodeOutline* Network::producer(const std::string& value) const {
  const auto found = producers_.find(value);
  return found != producers_.end() ? found->second : nullptr;
}

std::vector<const NodeOutline*> Network::readers(const std::string& value) const {
  std::vector<const NodeOutline*> found;
  for (auto [entry, last] = readers_.equal_range(value); entry != last; ++entry) found.push_back(entry->second);
  return found;
}

const NodeOutline* Network::only_reader(const std::string& value) const {
  const std::vector<const NodeOutline*> all = readers(value);
  return all.size() == 1 ? all[0] : nullptr;
}

Names Network::aliases(const std::string& initializer) const {
  const auto found = aliases_.find(initializer);
  return found != aliases_.end() ? found->second : Names();
}

std::string input_of(const NodeOutline& node, size_t i) { return i < node.inputs.size() ? node.inputs[i] : ""; }

int64_t integer_of(const NodeOutline& node, const char* attribute, int64_t otherwise) {
  const auto found = node.integers.find(attribute);
  return found != node.integers.end() ? found->second : otherwise;
}

bool is_one_of(const NodeOutline* node, std::initializer_list<std::string_view> ops) {
  const bool is_complete = node != nullptr && !input_of(*node, 0).empty() && !node->outputs.empty();
  return is_complete && std::ranges::count(ops, node->op) > 0;
}

bool ends_in_modules(const std::string& path, const std::string& tail) {
  return path == tail || path.ends_with("." + tail);
}

Tensor transposed(const Tensor& matrix) {
  constexpr int64_t tile = 32;  // rows, whose cache lines stay while their columns are read
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  const int64_t width = size_of(matrix.dtype());
  Tensor made(matrix.dtype(), {columns, rows});
  for (int64_t top = 0; top < rows; top += tile) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = top; i < std::min(top + tile, rows); ++i)
        std::memcpy(made.raw() + (j * rows + i) * width, matrix.raw() + (i * columns + j) * width, width);
    }
  }
  return made;
}

}  // namespace tenon::tuning
