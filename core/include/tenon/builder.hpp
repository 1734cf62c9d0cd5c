// Making a model, or editing one, with the ops of whatever packs are loaded. docs/builder.md is the manual.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tenon/model.hpp"

namespace tenon {
namespace building {
class Draft;
struct Block;
}  // namespace building

/// The line that an error names. As a default argument, it is the caller's.
struct SourceLine {
  SourceLine(std::string path = __builtin_FILE(), int number = __builtin_LINE())
      : file(std::move(path)), line(number) {}

  std::string file;
  int line;
};

struct BuilderOptions {
  std::string name;                            ///< of the graph
  std::map<std::string, int> opsets;           ///< by domain, "" being ONNX's; the newest for one that is not listed
  std::vector<std::filesystem::path> plugins;  ///< as in SessionOptions
};

/// A size of an input: a number, the name of a free size, or {} for a free size without one.
struct Size {
  Size() = default;
  template <std::integral T>
  Size(T size) : fixed(size) {}
  Size(const char* name) : symbol(name) {}
  Size(std::string name) : symbol(std::move(name)) {}

  std::optional<int64_t> fixed;
  std::string symbol;
};

/// PopART's InputSettings and VariableSettings. They are recorded in the metadata for other tools to read.
struct InputSettings {
  bool broadcast = false;  ///< every replica gets the same data
};
struct WeightSettings {
  enum class Group { all, consecutive, orthogonal, none };
  enum class Retrieval { one_per_group, all_reduce_replicas, all_replicas };

  bool feedable = false;  ///< lists it as an input too, so that a run may override it
  Group group = Group::all;
  int64_t group_size = 0;
  Retrieval retrieval = Retrieval::one_per_group;
};

/// The names of a node's outputs. Where one name is wanted, it is the first.
struct Outputs : std::vector<std::string> {
  operator const std::string&() const {
    require(!empty(), "the op has no output");
    return front();
  }
};

/// An input of an op: a tensor's name, "" for one that is left out, or a constant.
struct Operand {
  Operand(std::string tensor) : name(std::move(tensor)) {}
  Operand(const char* tensor) : name(tensor) {}
  Operand(const Outputs& first) : name(first) {}
  /// Unless its type is `exact`, a constant takes the element type that the op wants of it.
  Operand(Tensor data, bool exact = true) : constant(std::move(data)), has_exact_type(exact) {}
  Operand(double number) : Operand(Tensor::filled(DType::float64, {}, number), false) {}
  Operand(int number) : Operand(Tensor(Shape(), Ints{number}), false) {}
  Operand(const Ints& items) : Operand(Tensor(Shape{std::ssize(items)}, items), false) {}

  std::string name;
  std::optional<Tensor> constant;
  bool has_exact_type = true;
};

struct NodeOptions {
  std::string name;
  /// How many outputs the node has, or their names. By default it has those that the op requires, and at least one.
  std::variant<std::monostate, int, std::vector<std::string>> outputs;
  /// If not 0, the version of the op's domain, and the op need not be one that a pack offers. It is then not checked.
  int opset = 0;
};

struct NodeAttribute;
using NodeAttributes = std::vector<NodeAttribute>;
/// A default argument, where NodeAttribute is not complete yet.
inline const NodeAttributes& no_attributes();

/// Adds to one graph of a model. Copies and subgraph builders share the model, which one thread uses at a time.
/// Tensors are named by strings that are unique in the model. A call that throws leaves the model as it was.
class Builder {
 public:
  using Names = std::vector<std::string>;

  /// Keeps a name scope or annotations in force, in all graphs of the model, for as long as it lives.
  class [[nodiscard]] Scope {
   public:
    Scope(Scope&&) noexcept = default;
    Scope& operator=(Scope&&) = delete;
    ~Scope() { close(); }
    void close();

   private:
    friend Builder;
    Scope(std::shared_ptr<building::Draft> draft, int64_t key) : draft_(std::move(draft)), key_(key) {}

    std::shared_ptr<building::Draft> draft_;
    int64_t key_;
  };

  explicit Builder(const BuilderOptions& options = {}, const SourceLine& at = {});
  /// Edits a copy of a model, which keeps its opsets.
  explicit Builder(const Model& model, const BuilderOptions& options = {}, const SourceLine& at = {});

  /// Each of these returns the tensor's name: the one given, inside the name scope, and numbered if it is taken.
  std::string input(const std::string& name, DType dtype, const std::vector<Size>& shape,
                    const InputSettings& settings = {}, const SourceLine& at = {});
  /// Of a subgraph. What depends on it is inferred when an op takes the subgraph.
  std::string untyped_input(const std::string& name, const SourceLine& at = {});
  /// An initializer with a copy of `data`. It belongs to the main graph, so that it trains.
  std::string weight(const std::string& name, const Tensor& data, const WeightSettings& settings = {},
                     const SourceLine& at = {});
  /// A constant node, which never trains.
  std::string constant(const Tensor& data, const SourceLine& at = {});

  /// Checks a node, infers its outputs and adds it. `type` needs its domain, as in "domain.type", only if ONNX
  /// or another domain has an op of the same name.
  Outputs op(const std::string& type, const std::vector<Operand>& inputs,
             const NodeAttributes& attributes = no_attributes(), const NodeOptions& options = {},
             const SourceLine& at = {});
  /// A copy of a tensor that recomputation keeps.
  std::string checkpoint(const std::string& tensor, const SourceLine& at = {});

  void output(const std::string& tensor, const SourceLine& at = {});
  void remove_output(const std::string& tensor, const SourceLine& at = {});

  /// A builder whose graph may read this one's tensors. As an attribute, it stands for the graph as it is then.
  Builder subgraph(const std::string& name = "");

  Scope name_scope(const std::string& name, const SourceLine& at = {});
  /// "outer/inner"
  std::string scope_name() const;
  /// Puts annotations on every node that is added. An inner scope overrides an outer one.
  Scope annotations(const NodeAttributes& annotations, const SourceLine& at = {});
  NodeAttributes scoped_annotations() const;

  /// These find a node by any of its outputs. A change that the node or a later one cannot take is refused.
  void annotate(const std::string& tensor, const NodeAttributes& annotations, const SourceLine& at = {});
  void add_attribute(const std::string& tensor, const NodeAttribute& attribute, const SourceLine& at = {});
  void set_attribute(const std::string& tensor, const NodeAttribute& attribute, const SourceLine& at = {});
  void remove_attribute(const std::string& tensor, const std::string& name, const SourceLine& at = {});
  Names attribute_names(const std::string& tensor, const SourceLine& at = {}) const;
  /// Any but a graph.
  NodeAttribute attribute(const std::string& tensor, const std::string& name, const SourceLine& at = {}) const;

  /// Of this graph: the inputs without an initializer, the outputs, the initializers, and what its nodes compute.
  Names inputs() const;
  Names outputs() const;
  Names weights() const;
  Names values() const;
  /// What is inferred of a tensor. Its element type is undefined if it depends on an untyped input or a missing op.
  ValueInfo info(const std::string& tensor, const SourceLine& at = {}) const;

  /// A copy of an initializer's data.
  Tensor data(const std::string& weight, const SourceLine& at = {}) const;
  /// Gives initializers other data of the same type and shape.
  void set_weights(const Tensors& weights, const SourceLine& at = {});

  /// The versions of the domains that the model uses.
  std::map<std::string, int> opsets() const;
  /// Chooses the version of a domain, as the options do, until a node uses it.
  void set_opset(const std::string& domain, int version, const SourceLine& at = {});
  void set_name(const std::string& graph_name);
  void set_metadata(const std::string& key, const std::string& value);
  std::map<std::string, std::string> metadata() const;
  /// Has save() put these weights in a file, back to back. `location` is relative to the model's folder.
  void store_externally(const Names& weights, const std::string& location, const SourceLine& at = {});

  /// The whole model as it is now, for a session.
  Model model() const;
  /// Protobuf's text format.
  std::string to_text() const;
  /// A name that ends in .textproto gets text, and any other the binary form.
  void save(const std::filesystem::path& file, const SourceLine& at = {}) const;

 private:
  friend building::Draft;
  Builder(std::shared_ptr<building::Draft> draft, building::Block* block) : draft_(std::move(draft)), block_(block) {}

  std::shared_ptr<building::Draft> draft_;
  building::Block* block_;
};

/// As in {"axis", 1}, {"perm", {1, 0}}, {"to", DType::int32} or {"callee", subgraph}. Integers serve for floats.
struct NodeAttribute {
  using Value = std::variant<int64_t, double, std::string, Ints, std::vector<double>, Builder::Names, Tensor, Builder>;

  NodeAttribute(std::string key, Value content) : name(std::move(key)), value(std::move(content)) {}
  NodeAttribute(std::string key, DType dtype) : NodeAttribute(std::move(key), static_cast<int64_t>(dtype)) {}
  template <class T>
  NodeAttribute(std::string key, std::initializer_list<T> items) : name(std::move(key)) {
    using List =
        std::conditional_t<std::is_integral_v<T>, Ints,
                           std::conditional_t<std::is_floating_point_v<T>, std::vector<double>, Builder::Names>>;
    value = List(items.begin(), items.end());
  }

  std::string name;
  Value value;
};

inline const NodeAttributes& no_attributes() {
  static const NodeAttributes none;
  return none;
}

}  // namespace tenon
