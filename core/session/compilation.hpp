// From a model and the user's options to a lowered graph: what every kind of session starts with.
#pragma once

#include <set>
#include <string>

#include "core/compile/emitter.hpp"
#include "core/run/program.hpp"
#include "tenon/session.hpp"

namespace tenon {

/// The IR version that an opset came with, and at least 10.
int64_t ir_version_for(int opset);

/// Finds the packs, and checks the device and the packs' options against them.
Context make_context(const SessionOptions& options);

/// Reads a setting as an attribute or an option with that schema.
ir::Attribute to_attribute(const Setting& setting, const AttributeSchema& schema);

/// A source graph's inputs that have no initializer, or those that have one.
std::vector<ValueInfo> declared_inputs(const ir::Graph& source, bool initialized = false);
/// An inferred type with the file's names for its sizes.
ValueInfo describe_value(const ir::Graph& source, const std::string& name, const Tensor& type);

class Compilation {
 public:
  /// The graph's inputs are the source's that have no initializer, and then the initializers in `variables`.
  Compilation(const ir::Graph& source, Context shared, const std::set<std::string>& variables = {});

  /// Gives what the readers of a source's value get in place of the lowered one.
  using Interception = std::function<ir::Value*(const ir::Value& source_value, ir::Value* lowered)>;

  /// Lowers the source's nodes; all missing ops are one error.
  void lower(const Interception& intercept = nullptr);
  void lower(const ir::Node& node, const Interception& intercept);
  /// Makes an initializer an input, before lowering. The graph reads it as `type`, through a cast if that differs.
  ir::Value* add_variable(const std::string& name, const Tensor& type);
  /// A value of the source, by name, or an error that says what `wanted_as` it was asked for.
  const ir::Value& find_source(const std::string& name, const std::string& wanted_as) const;
  bool has_source(const std::string& name) const { return by_name_.contains(name); }
  ir::Value* find(const std::string& name, const std::string& wanted_as);
  void add_source_outputs();
  /// Adds copies of the initializers that were lowered as constants, but that ops turned out to update. If there are
  /// any, the compilation must start again, with them as variables.
  bool take_unexpected_state(Tensors& variables) const;
  /// Nodes that are emitted from here on are blamed on `label`.
  void act_as(std::string label);

  /// Optimizes the graph, whose outputs are set.
  std::shared_ptr<Program> finish();
  /// Places an optimized graph on the session's device.
  std::shared_ptr<Program> to_program(bool variables_on_device);
  /// A model of the graph, in an opset that has all of its ops.
  Model to_model(const ir::Model& like);

  const ir::Graph& source;
  Context context;
  std::shared_ptr<ir::Graph> graph = std::make_shared<ir::Graph>();
  Emitter emitter;
  Bindings bindings;

 private:
  std::unordered_map<std::string, const ir::Value*> by_name_;
};

}  // namespace tenon
