#include "frontend/tuning/parameters.hpp"

#include <cstring>
#include <set>

#include "tenon/support/text.hpp"

namespace tenon::tuning {
namespace {

using Parameters = std::vector<Parameter>;

/// The exporters' own names: "onnx::MatMul_871", "val_12", "/encoder/Constant_output_0".
bool is_made_up(const std::string& name) {
  return name.starts_with("onnx::") || name.starts_with("val_") || name.find('/') != std::string::npos;
}

/// ONNX stacks the directions, has both biases in one, and orders the gates iofc and zrh, where PyTorch has ifgo and
/// rzn.
Parameters of_recurrent(const NodeOutline& node, const std::string& initializer, const Shape& shape,
                        const Names& aliases) {
  const Ints gates = node.op == "LSTM" ? Ints{0, 2, 3, 1} : node.op == "GRU" ? Ints{1, 0, 2} : Ints{0};
  const bool is_bias = initializer == input_of(node, 3);
  const std::string kind = is_bias ? "bias_ih_l" : initializer == input_of(node, 1) ? "weight_ih_l" : "weight_hh_l";
  const auto alias = std::ranges::find_if(aliases, [&](const std::string& name) {
    return name.find(kind) != std::string::npos && !name.ends_with("_reverse");
  });
  if (alias == aliases.end() || shape.size() != (is_bias ? 2 : 3) || shape[0] > 2) return {};
  Names names = {*alias};
  if (is_bias) names.push_back(std::string(*alias).replace(alias->rfind(kind), kind.size(), "bias_hh_l"));
  Shape own = shape.slice(1);
  own[0] /= std::ssize(names);
  if (own[0] % std::ssize(gates) != 0) return {};
  Parameters found;
  for (int64_t direction = 0; direction < shape[0]; ++direction) {
    for (const std::string& name : names) {
      Ints blocks = gates;
      for (int64_t& block : blocks)
        block = own.product() * std::ssize(found) + own.product() / std::ssize(gates) * block;
      found.push_back({direction == 0 ? name : name + "_reverse", initializer, own, false, blocks});
    }
  }
  return found;
}

/// For an initializer that lost its name. The filters of a Conv did so because a BatchNorm was folded into them.
Parameters of_renamed(const NodeOutline* reader, const std::string& initializer, const Shape& shape,
                      const Names& aliases) {
  if (is_one_of(reader, {"LSTM", "GRU", "RNN"})) return of_recurrent(*reader, initializer, shape, aliases);
  Parameters found;
  for (const std::string& alias : aliases) {
    if (!ends_in_modules(alias, "weight")) continue;
    if (is_one_of(reader, {"PRelu"})) found.push_back({alias, initializer, {shape.product()}});
    const bool multiplies = is_one_of(reader, {"MatMul"}) && input_of(*reader, 1) == initializer;
    if (multiplies && shape.size() == 2) found.push_back({alias, initializer, {shape[1], shape[0]}, true});
  }
  return found;
}

Parameters of_initializer(const Network& network, const std::string& name, const Shape& shape) {
  const std::vector<const NodeOutline*> readers = network.readers(name);
  Parameters found;
  if (!is_made_up(name)) found.push_back({name, name, shape});
  for (const NodeOutline* reader : readers) {
    // The tracing exporter stores equal parameters once, and gives them their names again in this way.
    const bool renames = is_one_of(reader, {"Identity"}) && !is_made_up(reader->outputs[0]);
    if (renames && reader->outputs[0].find('.') != std::string::npos)
      found.push_back({reader->outputs[0], name, shape});
    if (found.empty()) found = of_renamed(reader, name, shape, network.aliases(name));
  }
  return found;
}

}  // namespace

Tensor Parameter::taken_from(const Tensor& stored) const {
  if (is_transposed) return transposed(stored);
  if (shape.product() == stored.count() && blocks.size() == 1) return stored.view(stored.dtype(), shape);
  Tensor made(stored.dtype(), shape);
  const size_t run = made.bytes() / blocks.size();
  for (size_t i = 0; i < blocks.size() && run > 0; ++i)
    std::memcpy(made.raw() + i * run, stored.raw() + blocks[i] * size_of(stored.dtype()), run);
  return made;
}

void Parameter::put(const Tensor& given, const Tensor& stored) const {
  require(given.has_shape() && given.shape() == shape, "'", name, "' is ", given, ", but the shape ", shape,
          " is expected");
  Tensor elements = within([&] { return "'" + name + "'"; }, [&] { return given.converted(stored.dtype()); });
  if (is_transposed) elements = transposed(elements);
  const size_t run = elements.bytes() / blocks.size();
  for (size_t i = 0; i < blocks.size() && run > 0; ++i)
    std::memcpy(stored.raw() + blocks[i] * size_of(stored.dtype()), elements.raw() + i * run, run);
}

std::vector<Parameter> find_parameters(const Network& network) {
  std::map<std::string, Parameters> by_initializer;
  std::multiset<std::string> claimed;
  for (const auto& [name, stored] : network.initializers) {
    if (!floats.contains(stored.dtype())) continue;
    by_initializer[name] = of_initializer(network, name, stored.shape());
    for (const Parameter& parameter : by_initializer[name]) claimed.insert(parameter.name);
  }
  Parameters all;
  for (auto& [name, own] : by_initializer) {
    // Several initializers that claim one name are pieces of a parameter, or products that its module does itself.
    std::erase_if(own,
                  [&](const Parameter& each) { return each.name != each.initializer && claimed.count(each.name) > 1; });
    if (own.empty())
      own.push_back(
          {.name = name, .initializer = name, .shape = network.initializers.at(name).shape(), .is_traced = false});
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

}  // namespace tenon::tuning
