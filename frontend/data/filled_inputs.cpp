#include "frontend/data/filled_inputs.hpp"

#include <algorithm>

namespace tenon {
namespace {

constexpr const char* tokens_name = "input_ids";

bool is_past(const std::string& input) { return input.starts_with("past_key_values."); }

bool follows_from_tokens(const std::string& input) {
  return is_past(input) || input == "position_ids" || input == "token_type_ids" || input == "use_cache_branch";
}

/// [batch, heads, 0, head size]. Any size that the file leaves free is 0.
Tensor empty_cache(const ValueInfo& input, int64_t samples) {
  require(input.type.rank() > 1, "cannot fill in '", input.name, "', whose shape the model does not give");
  Shape shape;
  for (const Dim size : input.type.dims()) shape.push_back(size.known() ? size.raw() : shape.empty() ? samples : 0);
  require(shape.product() == 0, "cannot fill in '", input.name, "', which is ", input.type, " and so is never empty");
  return {input.type.dtype(), shape};
}

Tensor filled_for(const ValueInfo& input, const Shape& tokens) {
  const DType dtype = input.type.dtype();
  if (is_past(input.name)) return empty_cache(input, tokens[0]);
  if (input.name == "use_cache_branch")
    return Tensor::filled(dtype, Shape::filled(std::max(input.type.rank(), 0), 1), 0);
  if (input.name == "token_type_ids") return Tensor::filled(dtype, tokens, 0);
  Tensor positions(DType::int64, tokens);
  for (int64_t i = 0; i < positions.count(); ++i) positions.data<int64_t>()[i] = i % tokens[1];
  return positions.converted(dtype);
}

}  // namespace

bool can_fill(const std::string& input, const std::map<std::string, int>& ranks) {
  return follows_from_tokens(input) && ranks.contains(tokens_name) && ranks.at(tokens_name) == 2;
}

void fill_inputs(Tensors& batch, const std::vector<ValueInfo>& inputs, bool carries_state) {
  const auto tokens = batch.find(tokens_name);
  if (tokens == batch.end() || tokens->second.rank() != 2) return;
  const auto holds_tokens = [](const auto& entry) { return is_past(entry.first) && entry.second.count() > 0; };
  const bool continues = carries_state || std::ranges::any_of(batch, holds_tokens);
  for (const ValueInfo& input : inputs) {
    if (batch.contains(input.name) || !follows_from_tokens(input.name)) continue;
    require(!continues || is_past(input.name) || input.name == "token_type_ids", "'", input.name,
            "' must be given as an array, since a batch continues earlier tokens");
    batch[input.name] = filled_for(input, tokens->second.shape());
  }
}

}  // namespace tenon
