// A model under construction. It is a source graph, and each of its nodes is also lowered, only to learn the types.
#pragma once

#include "core/compile/emitter.hpp"
#include "tenon/builder.hpp"
#include "tenon/support/text.hpp"

namespace tenon::building {

/// Of ONNX's own domain, unless the options say otherwise. Other runtimes take a while to read the newest.
inline constexpr int default_standard_opset = 26;

/// One graph of a draft. Its nodes refer directly to the values of the blocks around it.
struct Block {
  bool sees(const ir::Value& value) const { return value.graph == graph.get() || (parent && parent->sees(value)); }

  Block* parent = nullptr;
  std::shared_ptr<ir::Graph> graph = std::make_shared<ir::Graph>();
};

/// What an open Builder::Scope adds to new nodes.
struct OpenScope {
  std::string name;
  std::vector<ir::Attribute> annotations;
};

class Draft {
 public:
  Draft(const ir::Model& start, const BuilderOptions& options);

  const Registry& registry() const { return *context_.registry; }
  Block& main() { return blocks_.front(); }
  Block& add_block(Block& parent) { return blocks_.emplace_back(Block{&parent}); }

  /// The version of a domain that the model has, or will have once it uses the domain.
  int opset(const std::string& domain) const;
  void choose_opset(const std::string& domain, int version);
  /// The newest version that the packs know, or 0.
  int newest_opset(const std::string& domain) const;

  /// The scopes' names and then `name`, joined by slashes.
  std::string scoped(const std::string& name) const;
  std::vector<ir::Attribute> scoped_annotations() const;
  /// `wanted`, or if that is taken, the first free of `wanted/1`, `wanted/2` and so on.
  std::string unused_name(const std::string& wanted) const;
  bool is_taken(const std::string& name) const { return values_.contains(name); }
  /// A tensor that the block can read.
  ir::Value& find(const Block& block, const std::string& name) const;
  ir::Value& find_weight(const std::string& name) const;
  ValueInfo info(const ir::Value& value) const;

  void add_input(Block& block, const std::string& name, const ir::Declaration& declared);
  void add_weight(const std::string& name, const Tensor& data, bool feedable);
  void set_weights(const Tensors& weights);
  /// Checks a node and infers its outputs, as far as its inputs are typed. The model does not change.
  void check(const ir::Node& node) { check(node, *types_); }
  /// Adds a node that has been checked.
  void add_node(Block& block, ir::Node node);
  /// Gives a node other attributes, if it and all later nodes can take them.
  void edit(ir::Node& node, std::vector<ir::Attribute> attributes);

  /// A closed copy of a subgraph, for a node of `user`.
  ir::Body body(const Builder& subgraph, const Block& user) const;
  ir::Model snapshot() const;

  ir::Model model;                              ///< whose graph is the main block's
  std::map<int64_t, OpenScope> scopes;          ///< outermost first
  std::map<std::string, std::string> external;  ///< each weight's file

 private:
  /// The lowered values that stand for the draft's. All blocks share one lowered graph.
  struct Types {
    explicit Types(Context& context) : emitter(context, std::make_shared<ir::Graph>()) {}

    Emitter emitter;
    Bindings bindings;
    std::map<std::string, int64_t> sizes;  ///< the identity of each named free size
  };

  void bind_input(const ir::Value& input, Types& types) const;
  void check(const ir::Node& node, Types& types) const;
  std::unique_ptr<Types> infer_all();
  ir::Body close(const Block& block) const;

  Context context_;
  std::map<std::string, int> chosen_opsets_;
  std::deque<Block> blocks_;
  std::vector<const ir::Node*> nodes_;  // of all blocks, each after those that it reads
  std::map<std::string, ir::Value*> values_;
  mutable std::map<std::string, int> last_suffix_;  // spares unused_name() the numbers that it knows are taken
  std::unique_ptr<Types> types_;
};

/// Calls f, and puts the user's line before the message of an Error that it throws.
template <class F>
decltype(auto) blame(const SourceLine& at, F f) {
  return within([&] { return text(at.file, ":", at.line); }, f);
}

/// Refuses a tensor that is only a description.
Tensor owned_copy(const Tensor& data);

/// A node's origin, with the annotations that it has now.
std::shared_ptr<const ir::Origin> origin_of(const ir::Node& node, std::string label);

}  // namespace tenon::building
