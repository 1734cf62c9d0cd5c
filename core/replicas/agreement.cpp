#include "core/replicas/agreement.hpp"

#include "core/support/hash.hpp"

namespace tenon {
namespace {

class Checksum {
 public:
  void add(std::string_view bytes) { hash_ = mix(hash_, std::hash<std::string_view>()(bytes)); }

  void add(const Tensor& tensor) {
    add(to_text(tensor));
    if (tensor.has_value()) add({reinterpret_cast<const char*>(tensor.raw()), tensor.bytes()});
  }

  void add(const ir::Graph& graph) {
    for (const auto* values : {&graph.inputs, &graph.initializers}) {
      for (const ir::Value* value : *values) {
        add(value->name);
        add(value->type);
      }
    }
    for (const ir::Node* node : graph.nodes) {
      add(text(node->domain, ".", node->op_type, node->opset));
      for (const ir::Value* input : node->inputs) add(input != nullptr ? input->name : "");
      for (const ir::Attribute& attribute : node->attributes) {
        add(text(attribute.name, attribute.ints, attribute.floats, attribute.chars));
        if (attribute.tensor) add(*attribute.tensor);
        if (attribute.body.graph) add(*attribute.body.graph);
      }
    }
  }

  uint64_t value() const { return hash_; }

 private:
  uint64_t hash_ = 0;
};

std::string written(const Setting& setting) {
  if (!setting) return "not given";
  if (setting.kind == Setting::Kind::scalar) return setting.text;
  std::vector<std::string> items;
  for (const Setting& item : setting.items) items.push_back((item.key.empty() ? "" : item.key + ": ") + written(item));
  return "{" + join(items) + "}";
}

}  // namespace

Replicas join_for_training(const ir::Model& model, const SessionOptions& options, const TrainingOptions& training) {
  if (training.replicas == 1) return {};
  const Replicas replicas = Replicas::join(options);
  require(replicas.count() == training.replicas, "replicas is ", training.replicas, ", but this run has ",
          replicas.count(), "; start that many with mpirun, or leave it to `tenon train`");
  Checksum checksum;
  checksum.add(*model.graph);
  replicas.agree({{"the model's checksum", to_text(checksum.value())},
                  {"seed", to_text(options.seed)},
                  {"optimize", options.optimize ? "true" : "false"},
                  {"precision", options.mixed_precision ? "bf16" : "fp32"},
                  {"train.loss", written(training.loss)},
                  {"train.optimizer", written(training.optimizer)},
                  {"train.init", written(training.init)},
                  {"train.freeze", written(training.freeze)},
                  {"train.trainable", written(training.trainable)},
                  {"train.metrics", written(training.metrics)},
                  {"train.clip_grad_norm", written(training.clip_grad_norm)},
                  {"train.shard_optimizer", written(training.shard_optimizer)},
                  {"train.pipeline", written(training.pipeline)}});
  return replicas;
}

}  // namespace tenon
