// Looking at a model's nodes, and changing them. Unlike the builder, it needs no pack and infers nothing.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "tenon/session.hpp"

namespace tenon {

/// What a model says of itself.
struct ModelOutline {
  std::string producer_name;
  std::string domain;
  std::string description;
  int64_t version = 0;
  std::string graph_name;
  std::string graph_description;
  std::map<std::string, std::string> metadata;
  std::set<std::string> ops;  ///< qualified; those of subgraphs too
};

ModelOutline outline_of(const Model& model);

struct NodeOutline {
  std::string op;                   ///< without its domain
  std::vector<std::string> inputs;  ///< "" where absent; then what its bodies capture
  std::vector<std::string> outputs;
  std::string name;
  std::map<std::string, int64_t> integers;  ///< its attributes of one number
  std::map<std::string, double> reals;
};

/// Those of the main graph, each after the nodes that it reads.
std::vector<NodeOutline> nodes_of(const Model& model);

/// A copy in which the first input of node number `reader` passes through `part`. That is a model with one input, one
/// output and no weights, whose nodes take the opsets of `model`, and whose names `model` does not use.
Model with_part_before(const Model& model, size_t reader, const Model& part);

/// The main graph's. They share the model's memory, in which they need not be aligned.
Tensors initializer_data(const Model& model);
std::vector<std::string> output_names(const Model& model);

/// By initializer: the names that it had before the export, as far as the packs can tell.
std::map<std::string, std::vector<std::string>> aliases_of(const Model& model, const SessionOptions& options);

/// Changes a copy of a model's main graph, whose values it knows by their names.
class ModelEditor {
 public:
  explicit ModelEditor(const Model& model);
  ~ModelEditor();

  /// Of ONNX's own domain, in which nodes are added.
  int opset() const;
  bool has(const std::string& value) const;

  /// Adds one, or gives it other elements. Returns its name.
  std::string set_initializer(const std::string& name, Tensor elements);
  /// Any node that made its first output before is dropped. Returns that output.
  std::string add_node(const NodeOutline& node);
  /// The node that makes `from` makes `to` instead, and any that made `to` is dropped. Their readers stay.
  void redirect(const std::string& from, const std::string& to);
  void rename(const std::string& from, const std::string& to);
  void remove_output(const std::string& name);
  /// In what the file declares of a value and of all that follow from it, the last size that is `from` becomes `to`.
  void resize(const std::string& value, int64_t from, int64_t to);

  /// Drops the nodes, initializers and inputs that have lost their last reader.
  void prune();
  /// Prunes, and ends the editing.
  Model finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tenon
