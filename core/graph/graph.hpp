// The core's own graph. A source graph is what a file says; a lowered one has its ops resolved and its types inferred.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/graph/attribute.hpp"

namespace tenon {
struct KernelEntry;
struct OpEntry;
}  // namespace tenon

namespace tenon::ir {

struct Node;

/// Operand `index` of a node.
struct Use {
  Node* node;
  size_t index;
};

struct Value : TenonValue {
  bool is_constant() const { return producer == nullptr && type.raw() != nullptr; }
  /// The nodes that read its elements and are not retired, once per use.
  std::vector<Node*> readers() const;
  void drop_data() { type = Tensor::of_type(*type.abi()); }

  std::string name;
  Tensor type;  ///< with data, for a constant or an initializer
  Graph* graph = nullptr;
  Node* producer = nullptr;
  std::vector<Use> uses;
  int64_t reader_count = 0;  ///< the length of readers()
  Value* replacement = nullptr;
  bool is_result = false;    ///< an output of the graph, or an update
  bool is_variable = false;  ///< an input whose tensor lasts between runs
  bool is_donated = false;   ///< an input whose memory the run may overwrite, and give back as an output
  bool is_parked = false;    ///< waits outside the session's memory limit for a later phase
};

/// Follows replacements. Null stays null.
Value* current(Value* value);

/// Null where a value is.
std::vector<const Tensor*> types_of(const std::vector<Value*>& values);

/// The traits of a node whose outputs do not follow from its inputs alone, or are not all that it does.
inline constexpr uint32_t impure = TENON_OP_RANDOM | TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE;

/// The node of the user's model from which a lowered node descends.
struct Origin {
  /// Null if it has none of that name.
  const Attribute* annotation(std::string_view name) const;

  std::string label;  ///< "node 'conv1'", or "the node that makes 'y'"
  std::string op;
  std::vector<Attribute> annotations;
};

struct Node : TenonNode {
  /// The node's own, or null.
  const Attribute* attribute(std::string_view name) const;
  std::span<Value* const> captures() const { return std::span(inputs).subspan(input_count); }
  /// Whether the elements of operand i matter, and not only its shape.
  bool reads(size_t i) const;
  bool has(uint32_t trait) const { return (traits & trait) != 0; }
  bool has_bodies() const;
  /// Lists the values that its bodies capture after its own inputs.
  void gather_captures();
  /// Of a node in a graph. A retired one is not among its operands' readers.
  void set_retired(bool now);

  std::string name;
  std::string domain;
  std::string op_type;
  int opset = 0;
  std::vector<Value*> inputs;  ///< null where absent; then the captures
  size_t input_count = 0;
  std::vector<Value*> outputs;
  std::vector<Attribute> attributes;
  std::string other_fields;  ///< of its NodeProto, kept for saving

  const OpEntry* op = nullptr;
  std::shared_ptr<const OpEntry> region;         ///< owns `op`, if the node stands for a compiled region
  std::function<void(TenonCall&)> infer_shapes;  ///< in place of the shape rule that its op lacks
  const KernelEntry* device_kernel = nullptr;    ///< if it runs on the session's device
  uint32_t traits = 0;                           ///< the op's and its bodies'
  std::shared_ptr<const Origin> origin;
  uint64_t random_id = 0;    ///< tells its random numbers from other nodes'
  int64_t position = 0;      ///< a hint: nodes run in this order, where their edges allow
  Node* after = nullptr;     ///< of a side effect or a collective: the edge to the one that comes before it
  int64_t phase = 0;         ///< under a memory limit; it never falls along the order of the nodes
  size_t number = 0;         ///< how many nodes its graph had made before it
  bool only_checks = false;  ///< other nodes do its work, and plans just run its shape rule
  bool waits = false;        ///< follows from constants, and is folded once the rewrites have seen it
  bool is_held = false;      ///< stays as the file has it, until the packs that ask for that have seen it
  bool retired = false;      ///< nothing reads its outputs' elements any more
};

/// "node 'NAME' (OP, pack PACK)"
std::string describe(const Node& node);

/// What a file says of a value.
struct Declaration {
  Tensor type;
  std::vector<std::string> symbols;
  std::map<std::string, std::string> metadata;
  std::string proto;  ///< its ValueInfoProto, kept for saving
};

struct Output {
  std::string name;
  Value* value;
};

/// After a run, `variable` holds `value`.
struct Update {
  Value* variable;
  Value* value;
};

class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  Value* add_value(std::string name, Tensor type);
  Value* add_input(std::string name, Tensor type);
  /// Its outputs are values of this graph that have no producer yet. A side effect or a collective joins their order at
  /// its position, which has no more say in that afterwards.
  Node* add_node(Node node);
  void add_output(std::string name, Value* value);
  void set_update(Value* variable, Value* value);
  /// The inner value that stands for a value of the enclosing graph.
  Value* capture(Value* outer);

  /// Whatever read `old_value` reads `new_value`. The outputs and the updates follow at the next relink() or prune().
  void replace(Value* old_value, Value* new_value);
  /// Lists each value's uses anew, as is needed after changing a node's inputs directly.
  void relink();
  /// Puts the nodes in an order in which they can run. A cycle is an error.
  void sort();
  /// Also drops the nodes and constants that no output, update or side effect needs.
  void prune();

  /// `roots`, which are its nodes or null, and all that they depend on: each after its inputs' producers and the
  /// side effects before it, and otherwise by position.
  std::vector<Node*> ancestors_in_order(const std::vector<Node*>& roots) const;
  /// Calls f on each node, and on those of its bodies.
  void visit(const std::function<void(const Node&)>& f) const;
  const Declaration* declaration(const std::string& value_name) const;

  std::string name;
  std::vector<Value*> inputs;        ///< one that has data is an initializer that may be fed
  std::vector<Value*> initializers;  ///< of a source graph
  std::vector<Value*> captures;
  std::vector<Value*> captured;  ///< the outer value behind each capture, when the graph was made
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<Node*> nodes;
  std::map<std::string, Declaration> declarations;
  std::map<std::string, std::string> metadata;
  std::map<std::string, std::vector<std::string>> aliases;  ///< by initializer: further names that patterns match
  std::string other_fields;                                 ///< of its GraphProto, kept for saving
  int64_t last_position = 0;

 private:
  void join_effects(Node& node);

  Node* last_effect_ = nullptr;
  std::deque<Value> values_;
  std::deque<Node> node_storage_;
  std::unordered_map<const Value*, Value*> capture_of_;
  std::unordered_map<const Value*, size_t> update_of_;
};

/// A deep copy of a source graph.
std::shared_ptr<Graph> clone(const Graph& graph);

struct Model {
  std::shared_ptr<Graph> graph;
  int64_t ir_version = 0;
  std::map<std::string, int> opsets;
  std::map<std::string, std::string> metadata;  ///< to be read; other_fields saves it
  bool has_external_data = false;
  std::string other_fields;  ///< of its ModelProto, kept for saving
};

}  // namespace tenon::ir
