// Which nodes the pack takes, and how they become layers.
#include <cmath>
#include <map>

#include "network.hpp"

using tenon::Ints;
using tenon::Node;
using tenon::Value;

namespace {

bool is_image(Value value) {
  return value && !value.constant() && value.dtype() == tenon::DType::float32 && value.has_rank() && value.rank() == 4;
}

bool has_constant_weights(const Node& node) {
  for (int i = 1; i < node.input_count(); ++i) {
    if (node.input(i) && (!node.input(i).constant() || node.input(i).dtype() != tenon::DType::float32)) return false;
  }
  return true;
}

bool has_plain_window(const Node& node) {
  return node.attribute<std::string>("auto_pad") == "NOTSET" && !node.attribute_or("ceil_mode", false);
}

class Compiler {
 public:
  explicit Compiler(const tenon::Region& region) : header_{} {
    for (const Value input : region.inputs()) numbers_[input.handle()] = header_.inputs++;
    for (const Node& node : region.nodes()) numbers_[node.output(0).handle()] = add(node);
    for (const Value output : region.outputs()) outputs_.push_back(number(output));
    header_.layers = static_cast<int64_t>(layers_.size());
    header_.outputs = static_cast<int64_t>(outputs_.size());
  }

  void write(const tenon::Region& region) const {
    region.write(&header_, 1);
    region.write(layers_.data(), layers_.size());
    region.write(outputs_.data(), outputs_.size());
    region.write(weights_.data(), weights_.size());
  }

 private:
  int64_t number(Value value) const { return numbers_.at(value.handle()); }

  /// Returns the number of the node's result.
  int64_t add(const Node& node) {
    const int64_t x = number(node.input(0));
    Layer* before = x >= header_.inputs && node.input(0).used_once() ? &layers_[x - header_.inputs] : nullptr;
    if (node.is("BatchNormalization")) {
      tenon::require(before != nullptr, "a BatchNormalization is apart from its Conv");
      fold_normalization(node, *before);
      return x;
    }
    if (node.is("Relu") && before != nullptr &&
        (before->kind == Layer::Kind::conv || before->kind == Layer::Kind::add)) {
      before->ends_in_relu = 1;
      return x;
    }
    Layer layer{Layer::Kind::relu, x};
    if (node.is("Conv")) read_conv(node, layer);
    if (node.is("MaxPool")) read_window(node, node.attribute<Ints>("kernel_shape"), layer = {Layer::Kind::max_pool, x});
    if (node.is("GlobalAveragePool")) layer.kind = Layer::Kind::global_mean;
    if (node.is("Add")) layer = {Layer::Kind::add, x, number(node.input(1))};
    layers_.push_back(layer);
    return header_.inputs + static_cast<int64_t>(layers_.size()) - 1;
  }

  static void read_window(const Node& node, const Ints& kernel, Layer& layer) {
    const Ints strides = node.attribute_or("strides", Ints{1, 1});
    const Ints dilations = node.attribute_or("dilations", Ints{1, 1});
    const Ints pads = node.attribute_or("pads", Ints{0, 0, 0, 0});
    layer.kernel = {kernel[0], kernel[1]};
    layer.strides = {strides[0], strides[1]};
    layer.dilations = {dilations[0], dilations[1]};
    layer.pads_before = {pads[0], pads[1]};
    layer.pads_after = {pads[2], pads[3]};
  }

  void read_conv(const Node& node, Layer& layer) {
    const tenon::TensorView w = node.input(1).constant();
    const tenon::TensorView b = node.input(2).constant();
    read_window(node, {w.size(2), w.size(3)}, layer);
    layer.kind = Layer::Kind::conv;
    layer.filters = w.size(0);
    layer.groups = node.attribute<int64_t>("group");
    layer.weights = static_cast<int64_t>(weights_.size());
    layer.biases = layer.weights + w.count();
    weights_.insert(weights_.end(), w.data<const float>(), w.data<const float>() + w.count());
    for (int64_t m = 0; m < layer.filters; ++m) weights_.push_back(b ? b.data<const float>()[m] : 0);
  }

  /// (conv - mean) scale / sqrt(variance + epsilon) + shift
  void fold_normalization(const Node& node, const Layer& conv) {
    const auto of = [&](int input, int64_t m) { return node.input(input).constant().data<const float>()[m]; };
    const int64_t per_filter = (conv.biases - conv.weights) / conv.filters;
    for (int64_t m = 0; m < conv.filters; ++m) {
      const float factor = of(1, m) / std::sqrt(of(4, m) + node.attribute<float>("epsilon"));
      for (int64_t i = 0; i < per_filter; ++i) weights_[conv.weights + m * per_filter + i] *= factor;
      weights_[conv.biases + m] = (weights_[conv.biases + m] - of(3, m)) * factor + of(2, m);
    }
  }

  Header header_;
  std::vector<Layer> layers_;
  Ints outputs_;
  std::vector<float> weights_;
  std::map<TenonValue*, int64_t> numbers_;
};

}  // namespace

bool Network::claims(const Node& node, const tenon::Options& options) {
  const Value x = node.input(0);
  if (!is_image(x) || node.output(1)) return false;
  if (node.is("Conv")) return has_constant_weights(node) && node.input(1).count() > 0 && has_plain_window(node);
  if (node.is("MaxPool")) return has_plain_window(node) && node.attribute_or("dilations", Ints{1, 1}) == Ints{1, 1};
  if (node.is("Add")) return is_image(node.input(1)) && x.dims() == node.input(1).dims();
  if (!node.is("BatchNormalization")) return node.is("Relu") || node.is("GlobalAveragePool");
  // It only changes the weights of the Conv before it.
  const Node conv = x.producer("Conv");
  return conv && claims(conv, options) && x.used_once() && has_constant_weights(node) &&
         !node.attribute_or("training_mode", false);
}

void Network::compile(const tenon::Region& region) { Compiler(region).write(region); }

TENON_OPS(pack) {
  pack.relies_on("nn");
  tenon::compile_regions<Network>(pack);
}
