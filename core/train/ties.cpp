#include "core/train/ties.hpp"

#include <cstring>
#include <unordered_set>

#include "core/tensor/weights.hpp"

namespace tenon {
namespace {

using ir::Node;
using ir::Value;

/// Calls f(a, b) with the byte offsets of each element in a matrix and in its transpose, until that returns false. It
/// goes by tiles, which stay in the cache.
template <class F>
bool all_mirrored(const Tensor& matrix, F f) {
  constexpr int64_t tile = 32;
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  const int64_t width = size_of(matrix.dtype());
  for (int64_t top = 0; top < rows; top += tile) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = top; i < std::min(top + tile, rows); ++i) {
        if (!f((i * columns + j) * width, (j * rows + i) * width)) return false;
      }
    }
  }
  return true;
}

bool is_float_matrix(const Value& value) {
  return value.is_constant() && value.type.rank() == 2 && floats.contains(value.type.dtype()) && value.type.count() > 1;
}

/// Placeholders of zeros are equal without being one weight.
bool is_uniform(const Tensor& matrix) {
  const size_t width = size_of(matrix.dtype());
  return std::memcmp(matrix.raw(), matrix.raw() + width, matrix.bytes() - width) == 0;
}

bool is_equal(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && std::memcmp(a.raw(), b.raw(), a.bytes()) == 0;
}

bool is_transpose(const Tensor& a, const Tensor& b) {
  const auto is_same = [&, width = size_of(a.dtype())](int64_t in_a, int64_t in_b) {
    return std::memcmp(a.raw() + in_a, b.raw() + in_b, width) == 0;
  };
  return a.shape() == Shape{b.shape()[1], b.shape()[0]} && all_mirrored(a, is_same);
}

/// The other matrices that are read by nodes which depend on a lookup. A teacher's equal table is not among them.
std::vector<Value*> matrices_after(const ir::Graph& source, const Node& lookup) {
  std::unordered_set<const Value*> later(lookup.outputs.begin(), lookup.outputs.end());
  std::unordered_set<const Value*> read;
  for (const Node* node : source.nodes) {
    if (std::ranges::none_of(node->inputs,
                             [&](const Value* input) { return input != nullptr && later.contains(input); }))
      continue;
    later.insert(node->outputs.begin(), node->outputs.end());
    for (const Value* input : node->inputs) {
      // Some exporters leave a Transpose or a Cast between the matrix and its product.
      for (; input != nullptr && !later.contains(input); input = input->producer->inputs[0]) {
        read.insert(input);
        if (input->producer == nullptr || input->producer->inputs.size() != 1) break;
      }
    }
  }
  std::vector<Value*> matrices;
  std::ranges::copy_if(source.initializers, std::back_inserter(matrices), [&](const Value* value) {
    return value != lookup.inputs[0] && read.contains(value) && is_float_matrix(*value);
  });
  return matrices;
}

Tie tie(ir::Graph& source, Value& table, Value& copy, const OpEntry& op, bool is_transposed) {
  Tie made{table.name, copy.name, is_transposed, std::erase(source.inputs, &copy) > 0};
  std::erase(source.initializers, &copy);
  copy.drop_data();
  std::vector<std::string>& aliases = source.aliases[table.name];
  aliases.push_back(copy.name);
  std::ranges::copy(source.aliases[copy.name], std::back_inserter(aliases));

  Node node{.domain = op.domain,
            .op_type = op.op_type,
            .opset = op.since,
            .inputs = {&table},
            .input_count = 1,
            .outputs = {&copy}};
  node.origin = std::make_shared<ir::Origin>(ir::Origin{"the tie of '" + copy.name + "'"});
  source.add_node(std::move(node));
  source.sort();
  return made;
}

}  // namespace

Tensor Tie::copy_of(const Tensor& table_elements) const {
  if (!is_transposed) return table_elements;
  Tensor made(table_elements.dtype(), {table_elements.shape()[1], table_elements.shape()[0]});
  all_mirrored(table_elements, [&, width = size_of(made.dtype())](int64_t from, int64_t to) {
    std::memcpy(made.raw() + to, table_elements.raw() + from, width);
    return true;
  });
  return made;
}

std::vector<Tie> tie_embeddings(ir::Graph& source, const Registry& registry) {
  const OpEntry* lookup = registry.role("lookup");
  std::vector<Tie> ties;
  for (const Node* node : std::vector(source.nodes)) {
    if (lookup == nullptr || node->op_type != lookup->op_type || node->domain != lookup->domain) continue;
    Value* table = node->inputs.empty() ? nullptr : node->inputs[0];
    if (table == nullptr || !is_float_matrix(*table) || is_uniform(table->type)) continue;
    for (Value* copy : matrices_after(source, *node)) {
      const auto is_its_table = [&](const Tie& earlier) { return earlier.table == copy->name; };
      if (copy->type.dtype() != table->type.dtype() || std::ranges::any_of(ties, is_its_table)) continue;
      const bool is_transposed = is_transpose(table->type, copy->type);
      if (!is_transposed && !is_equal(table->type, copy->type)) continue;
      release_pages(copy->type);
      ties.push_back(
          tie(source, *table, *copy, registry.required_role(is_transposed ? "transpose" : "identity"), is_transposed));
    }
  }
  return ties;
}

Value* untie(ir::Graph& source, const Tie& tie, Tensor elements) {
  const auto node = std::ranges::find_if(source.nodes, [&](const Node* candidate) {
    return !candidate->outputs.empty() && candidate->outputs[0] != nullptr && candidate->outputs[0]->name == tie.copy;
  });
  Value* copy = (*node)->outputs[0];
  source.nodes.erase(node);
  copy->producer = nullptr;
  copy->type = std::move(elements);
  source.initializers.push_back(copy);
  if (tie.was_input) source.inputs.push_back(copy);
  source.relink();
  return copy;
}

}  // namespace tenon
