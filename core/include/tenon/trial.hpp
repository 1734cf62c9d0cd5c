// Running a model one node at a time, in memory that the caller provides: for tools that test packs. A session plans
// its memory and skips all this, so nothing here is fast.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tenon/packs.hpp"

namespace tenon {

class Program;
struct Context;

/// A model of one node. An input without a name is absent, and one with data is a constant. Its attributes are those of
/// the first node of `attributes`, and the model's outputs are those of the node's that are not opaque.
Model model_of_op(const Schema& op, const std::vector<ValueInfo>& inputs, size_t output_count,
                  const std::optional<Model>& attributes = {});

struct TrialOptions {
  /// By input of the model: a type in place of the declared one, unless it is undefined. With data, it is a constant.
  std::vector<Tensor> inputs;
  bool optimize = false;
  /// Null, or an op whose nodes are replaced by their expansion.
  const Schema* expand = nullptr;
  /// With any, the outputs are the gradients of these feeds. Each of `seeds` that has data is then a further feed, the
  /// gradient of the model's output in that place.
  std::vector<size_t> wrt;
  std::vector<Tensor> seeds;
  /// Of an optimizer's state whose own shape is not known.
  std::optional<Shape> state_shape;
};

/// A compiled model. Its values are numbered, the feeds first; -1 is an absent operand.
class Trial {
 public:
  /// A rule that made nodes in the compilation.
  struct Rule {
    enum class Kind { gradient, expansion, rewrite };

    Kind kind;
    const Schema* op;
    std::string pack;
    std::string name;  ///< of a rewrite
  };

  struct Node {
    const Schema* op;
    KernelInfo kernel;
    uint32_t traits;            ///< the op's and its bodies'
    bool only_checks;           ///< other nodes do its work, and only its shape rule runs
    size_t input_count;         ///< the inputs after these are what its bodies capture
    std::vector<int> inputs;    ///< values
    std::vector<bool> is_read;  ///< by input: its elements matter, and not only its shape
    std::vector<int> outputs;
  };

  struct Results {
    std::vector<Tensor> outputs;
    std::vector<std::pair<int, int>> in_place;  ///< each output that the kernel allows in the memory of that input
  };

  /// Gives memory of that type on the type's device, for an output or for -1 the scratch.
  using Allocator = std::function<Tensor(int output, const Tensor& type)>;

  /// The kernel made an output other than the shape rule said.
  struct Contradiction : Error {
    using Error::Error;
  };

  /// The whole model, as a session would run it.
  std::vector<Tensor> run(const std::vector<Tensor>& feeds) const;
  /// Infers, prepares and runs one node, and waits for its device. Absent inputs are ignored.
  Results run_node(size_t node, const std::vector<Tensor>& inputs, const Allocator& allocator = nullptr) const;

  std::vector<Tensor> values;  ///< what is known of each before a run; a constant has its data
  std::vector<Node> nodes;     ///< in order
  std::vector<int> outputs;
  std::vector<Rule> rules;

 private:
  friend class Workbench;
  std::shared_ptr<const Program> program_;
};

/// The packs and the open device of a session, for any number of trials.
class Workbench {
 public:
  /// As if the first pack of the name `without_pack` were not there.
  explicit Workbench(const SessionOptions& options, const std::string& without_pack = "");

  const std::string& device() const;
  Trial compile(const Model& model, const TrialOptions& options) const;

 private:
  std::shared_ptr<const Context> context_;
};

}  // namespace tenon
