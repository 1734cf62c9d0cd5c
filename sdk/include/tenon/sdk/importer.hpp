// Import rules: what a pack knows of one producer's files. tenon/importer.h has the contracts.
//
//   static const TenonImporter importer = importer_of<mark_buffers>();
//   pack.service(TENON_IMPORTER, &importer);
#pragma once

#include "tenon/importer.h"
#include "tenon/sdk/graph.hpp"

namespace tenon {

/// A model as its file has it. Only its inputs and initializers have types.
class Import {
 public:
  explicit Import(TenonImport* model) : model_(model) {}

  /// In order, with those of the bodies.
  std::vector<Node> nodes() const { return std::vector<Node>(model_->nodes, model_->nodes + model_->node_count); }
  Values initializers() const { return Values(model_->initializers, model_->initializers + model_->initializer_count); }

  /// Each is empty if the file has none.
  std::string name(const Node& node) const { return model_->node_name(model_, Unwrapped(node).handle()); }
  std::string metadata(const char* key) const { return model_->graph_metadata(model_, key); }
  std::string metadata(const Node& node, const char* key) const {
    return model_->node_metadata(model_, Unwrapped(node).handle(), key);
  }
  std::string metadata(Value value, const char* key) const {
    return model_->value_metadata(model_, value.handle(), key);
  }

  /// A further name, which the patterns of a session file match.
  void add_alias(Value initializer, const std::string& alias) const {
    model_->add_alias(model_, initializer.handle(), alias.c_str());
  }
  /// It trains only if `trainable` names it in full.
  void mark_no_weight(Value initializer, const char* reason) const {
    model_->mark(model_, initializer.handle(), TENON_MARK_NO_WEIGHT, reason);
  }
  /// No gradient passed it in the producer's model. Training warns if one does now.
  void mark_lost_gradient(Value value, const char* reason) const {
    model_->mark(model_, value.handle(), TENON_MARK_LOST_GRADIENT, reason);
  }
  /// It stands for several of the producer's parameters. If it trains, a warning gives the remedy.
  void mark_merged(Value initializer, const char* remedy) const {
    model_->mark(model_, initializer.handle(), TENON_MARK_MERGED, remedy);
  }

 private:
  struct Unwrapped : Node {
    explicit Unwrapped(const Node& node) : Node(node) {}
    const TenonNode* handle() const { return node_; }
  };

  TenonImport* model_;
};

/// The service that asks `rule` about each model that is trained.
template <void (*rule)(const Import&)>
TenonImporter importer_of() {
  auto importer = detail::sized<TenonImporter>();
  importer.import_rule = [](void* /*user*/, TenonImport* model) {
    return detail::guarded([&] { rule(Import(model)); });
  };
  return importer;
}

}  // namespace tenon
