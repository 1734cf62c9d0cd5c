// The one way in which nodes enter a lowered graph, whether from a file, a gradient rule, an expansion or a rewrite.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/compile/phases.hpp"
#include "core/graph/graph.hpp"
#include "core/packs/registry.hpp"
#include "core/run/memory_limit.hpp"
#include "core/tensor/weights.hpp"

struct TenonEditor {};

namespace tenon {

/// What all graphs of one compilation share.
struct Context {
  enum class Goal {
    run,
    save,           ///< keeps the types as they are, and folds only shape arithmetic
    save_standard,  ///< also expands every op outside the default domain
  };

  std::shared_ptr<const Registry> registry;
  std::string device = "cpu";
  std::shared_ptr<Device> stream;      ///< null on the CPU
  std::shared_ptr<MemoryLimit> limit;  ///< null without one
  Thrift thrift = Thrift::idle;
  bool allow_fallback = true;
  bool mixed_precision = false;
  Goal goal = Goal::run;
  bool optimize = true;
  bool training = false;
  /// Whether the file's nodes stay as they are until the first rewrite(), for packs that claim or rewrite them.
  bool holds_nodes = false;
  std::map<const LoadedPack*, std::vector<ir::Attribute>> options;
  std::shared_ptr<ConstantPool> constants = std::make_shared<ConstantPool>();  ///< the session's
  /// Makes an optimizer's state: (name, type, fill).
  std::function<ir::Value*(const char*, const Tensor&, double)> make_variable;
  /// Null, or hears of each gradient rule, expansion and rewrite that makes nodes.
  std::function<void(const ir::Node&, const Callback<TenonRule>&)> observer;
  /// Initializers that were lowered as constants, but that an op turned out to update.
  std::set<std::string> unexpected_state;
  int depth = 0;  ///< of rules within rules
  /// While saving in standard form: whether the current expansion has emitted an op of another domain.
  bool met_foreign_op = false;
};

using Values = std::vector<ir::Value*>;
/// From the values of one graph to those that stand for them in another.
using Bindings = std::unordered_map<const ir::Value*, ir::Value*>;

/// Gives each anonymous unknown size an identity.
Tensor with_symbols(const Tensor& type);
/// Adds what another description of a computed value knows of its shape.
void learn(ir::Value& value, const Tensor& other);

class Emitter : public TenonEditor {
 public:
  /// The emitter of a body may be given values of `parent`'s graph, and captures them.
  Emitter(Context& context, std::shared_ptr<ir::Graph> graph, Emitter* parent = nullptr);

  Context& context() const { return context_; }
  ir::Graph& graph() const { return *graph_; }
  bool is_body() const { return parent_ != nullptr; }

  /// Each unknown size gets an identity of its own.
  ir::Value* input(std::string name, const Tensor& type);
  /// Equal small constants without a name are one value.
  ir::Value* constant(Tensor tensor, std::string name = "");
  /// The value of this graph that stands for `value`.
  ir::Value* local(ir::Value* value);

  /// Checks a node, and then simplifies, infers, expands, folds, reuses or adds it. The draft's outputs only say which
  /// are wanted, by being non-null. Returns the values that stand for them.
  Values emit(ir::Node draft);
  /// Emits on behalf of the node that is being worked on.
  Values emit(const OpEntry& op, Values inputs, std::vector<ir::Attribute> attributes, size_t output_count);
  ir::Value* emit_role(const std::string& role, Values inputs, std::vector<ir::Attribute> attributes = {});
  ir::Value* cast(ir::Value* value, DType dtype);

  /// Emits one node of another graph, and binds its outputs.
  void lower(const ir::Node& node, Bindings& bindings);
  ir::Value* resolve(const ir::Value* value, Bindings& bindings);
  Values inline_body(const ir::Body& body, const Values& inputs);

  Emitter& begin_body(std::span<const Tensor> input_types);
  const ir::Body& end_body(const Values& outputs);

  /// Calls a pack's rule for a node, and returns its `result_count` results. Replacements that it asks for are made
  /// once it succeeds. An optional rule that needs what is not known yet has declined.
  Values apply(const Callback<TenonRule>& rule, const ir::Node& node, size_t result_count, bool is_optional = false,
               TenonValue* const* output_gradients = nullptr, uint8_t* needed = nullptr);
  /// The node's expansion, with a value for each of its outputs.
  Values expand(const ir::Node& node);
  /// Replaces a node of the graph by its expansion.
  void expand_in_place(ir::Node& node);
  /// Emits each node that is held again, so that it is expanded or widened like any other.
  void release_held_nodes();
  /// Checks that `new_value` can stand for `old_value`, and replaces it.
  void replace(ir::Value* old_value, ir::Value* new_value);
  /// Computes a node that has waited to be folded, and returns whether it could.
  bool fold_now(ir::Node& node);
  /// Frees the large constants that were made since the last call, and that no node reads and `kept` does not list.
  void drop_unused_constants(const Values& kept = {});

  /// On whose behalf nodes are emitted.
  struct Agent {
    std::shared_ptr<const ir::Origin> origin;
    uint64_t random_id = 0;
    int64_t position = 0;  ///< 0: at the end
    const LoadedPack* pack = nullptr;
    std::vector<std::pair<ir::Value*, ir::Value*>> replacements;
  } agent;
  /// Whether the nodes that a rule emits run where its node did, or after all others.
  bool in_place = false;
  /// Whether folds that would make a weight larger still wait.
  bool keeps_compact = true;
  /// The producers of the values that were replaced.
  std::vector<ir::Node*> replaced;

 private:
  ir::Value* readable(ir::Value* value);
  Values settle(ir::Node& node);
  bool should_hold(const ir::Node& node) const;
  bool has_device_kernel(const ir::Node& node) const;
  void infer(ir::Node& node);
  void replace_outputs(const ir::Node& node, const Values& results);
  Values in_standard_form(ir::Node& node, bool can_run);
  Values fold_or_add(ir::Node& node);
  ir::Value* derived_constant(const Tensor& tensor, std::string name = "");
  const ir::Node* find_twin(const ir::Node& node) const;
  void record_state(const OpEntry& op, const Values& inputs, const Values& results);

  Context& context_;
  std::shared_ptr<ir::Graph> graph_;
  Emitter* parent_;
  bool is_as_written_ = false;  // the node being emitted is the file's, or the same in a newer version of its op
  std::unordered_multimap<uint64_t, const ir::Node*> nodes_by_hash_;
  std::unordered_map<std::string, ir::Value*> small_constants_;
  Bindings outer_constants_;  // and the values that wait to become ones
  Bindings aligned_copies_;
  Values fresh_constants_;
  std::list<Emitter> children_;
  ir::Body finished_;
};

}  // namespace tenon
