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

/// `first`, whose first output is the first input of the node of `second`, a model of one op. That node's other inputs
/// follow those of `first`, and its outputs come before those of `first`, of which the link is kept only on request.
Model chained(const Model& first, const Model& second, bool keeps_link);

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
    std::vector<int> optional_outputs;  ///< the places of those that a plan leaves out if nothing reads them
    size_t claimed_nodes = 0;           ///< of the model's, if it is a region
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
  /// Infers, prepares and runs one node, and waits for its device. Absent inputs are ignored. The kernel is not given
  /// the `unread` ones of its optional outputs.
  Results run_node(size_t node, const std::vector<Tensor>& inputs, const Allocator& allocator = nullptr,
                   const std::vector<int>& unread = {}) const;

  std::vector<Tensor> values;  ///< what is known of each before a run; a constant has its data
  std::vector<Node> nodes;     ///< in order
  std::vector<int> outputs;
  std::vector<Rule> rules;

 private:
  friend class Workbench;
  std::shared_ptr<const Program> program_;
};

/// While one lives, it runs the parallel work of the kernels that its thread calls, in place of the pool. So a test can
/// choose the order of what would happen at once.
class Conductor {
 public:
  /// Throws nothing, and may be called on any thread.
  using Part = std::function<void(int index)>;

  /// Work is split into no more parts than these, whatever the thread count.
  Conductor(int ranges, int members);
  Conductor(const Conductor&) = delete;
  Conductor& operator=(const Conductor&) = delete;
  virtual ~Conductor();

  /// Each calls every part once, and returns when all have.
  virtual void run_ranges(int count, const Part& range) = 0;
  virtual void run_team(int size, const Part& member) = 0;
  /// On a member's thread. Returns once each other member has come here too, or has ended.
  virtual void barrier() = 0;

  const int most_ranges;
  const int most_members;

 private:
  Conductor* outer_;
};

/// The packs and the open device of a session, for any number of trials.
class Workbench {
 public:
  /// As if the first pack of the name `without_pack` were not there.
  explicit Workbench(const SessionOptions& options, const std::string& without_pack = "");

  const std::string& device() const;
  /// The one for which the pack compiles regions, if it does.
  std::optional<std::string> device_of_regions(const std::string& pack) const;
  Trial compile(const Model& model, const TrialOptions& options) const;

 private:
  std::shared_ptr<const Context> context_;
};

}  // namespace tenon
