#include "core/session/feeds.hpp"

#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

void unshare(Tensor& result) {
  if (result.is_sequence() || result.owner().use_count() > 1) result = result.clone();
}

}  // namespace

void refuse_unknown(const Tensors& given, std::initializer_list<const std::vector<ValueInfo>*> known) {
  std::vector<std::string> names;
  for (const std::vector<ValueInfo>* inputs : known) {
    for (const ValueInfo& input : *inputs) names.push_back(input.name);
  }
  std::sort(names.begin(), names.end());
  for (const auto& [name, tensor] : given) {
    if (!std::binary_search(names.begin(), names.end(), name)) {
      fail("the model has no input '", name, "'", suggest(name, names));
    }
  }
}

const Tensor& feed_for(const Tensors& given, const std::string& name) {
  const auto found = given.find(name);
  require(found != given.end(), "the input '", name, "' is missing");
  return found->second;
}

const Tensor& feed_for(const Tensors& given, const std::string& name, const Tensor& type) {
  static const Tensor none = Tensor::none();
  return type.is_optional() && !given.contains(name) ? none : feed_for(given, name);
}

SymbolCheck::SymbolCheck(const std::vector<ValueInfo>& inputs) {
  std::map<std::string, Axis> first;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (int axis = 0; axis < std::ssize(inputs[i].symbols); ++axis) {
      const std::string& symbol = inputs[i].symbols[axis];
      if (symbol.empty() || symbol == "?") continue;
      const auto [earlier, is_new] = first.emplace(symbol, Axis{i, axis});
      if (is_new) continue;
      pairs_.push_back({earlier->second,
                        {i, axis},
                        text("the inputs '", inputs[earlier->second.input].name, "' and '", inputs[i].name, "' give '",
                             symbol, "'")});
    }
  }
}

void SymbolCheck::operator()(std::span<const Tensor* const> feeds) const {
  const auto size = [&](Axis at) {
    return at.axis < feeds[at.input]->rank() ? Dim(feeds[at.input]->shape()[at.axis]) : Dim();
  };
  for (const Pair& pair : pairs_) {
    if (differs(size(pair.first), size(pair.second)) && !warned_.exchange(true)) {
      log::warning(text(pair.description, " two sizes, ", size(pair.first), " and ", size(pair.second)));
    }
  }
}

void make_exclusive(std::vector<Tensor>& results) { std::for_each(results.begin(), results.end(), unshare); }

Tensors exclusive(Tensors results) {
  for (auto& [name, result] : results) unshare(result);
  return results;
}

Tensors name_results(const std::vector<ValueInfo>& outputs, std::vector<Tensor> results) {
  Tensors named;
  for (size_t i = 0; i < outputs.size(); ++i) named[outputs[i].name] = std::move(results[i]);
  return named;
}

}  // namespace tenon
