// One node with its operands: how the core calls shape rules and kernels.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/graph/graph.hpp"
#include "core/packs/pack.hpp"

namespace tenon {

class Program;

/// What all plans and threads share of a node.
struct NodeRuntime {
  struct Body {
    std::shared_ptr<const Program> program;
    std::vector<size_t> captures;  ///< positions among the node's operands
  };

  const KernelEntry* kernel = nullptr;
  Device* device = nullptr;  ///< of the kernel
  std::map<std::string, Body, std::less<>> bodies;
  std::recursive_mutex mutex;
  std::map<std::string, std::shared_ptr<void>> shared;
};

/// An output that shares, may take over, or may hold an input's memory.
struct Alias {
  int output;
  int input;
  size_t offset = 0;
};

class Call : public TenonCall {
 public:
  /// `operands` are the inputs and then the captures. The tensors must outlast the call.
  Call(const ir::Node& graph_node, std::vector<const Tensor*> given, const std::vector<Tensor*>& results);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { release_kernel(); }

  const ir::Node& graph_node() const { return *static_cast<const ir::Node*>(node); }
  /// Null if absent.
  Tensor* output(int i) const;
  void set_output(int i, Tensor* tensor) { output_list_[i] = tensor != nullptr ? tensor->abi() : nullptr; }
  bool outputs_are_empty() const;

  /// Runs the shape rule. False if it needed a size or a value that is not known yet.
  bool infer();
  /// Prepares the kernel. False if that needs a value that is not known yet.
  bool prepare();
  void release_kernel();
  bool has_run() const { return prepared_.run != nullptr; }
  size_t scratch_bytes() const { return prepared_.scratch_bytes; }

  void set_scratch(const Tensor& memory, size_t offset);

  Tensor allocate(int output, const Tensor& type) const {
    return allocator ? allocator(output, type) : type.allocated();
  }

  /// Runs the prepared kernel on outputs and scratch that are in place.
  void run();
  /// Also prepares it, if need be, and provides its scratch and whatever outputs are not `fixed`.
  void run_alone();

  std::vector<const Tensor*> operands;
  std::vector<bool> fixed;  ///< outputs whose shape and memory a plan has settled
  std::vector<int> values_read;
  bool missed_value = false;
  bool contradicted = false;         ///< the kernel made an output other than the shape rule said
  std::vector<Tensor> body_types;    ///< what infer_body last gave
  std::vector<Tensor> lent_strings;  ///< the bodies' results to which the outputs may point
  std::vector<Alias> views;
  std::vector<Alias> overwrites;
  std::vector<Alias> embeddings;
  NodeRuntime* runtime = nullptr;
  const uint64_t* run_key = nullptr;
  /// Null, or gives the memory that the call would allocate: for an output, or for -1 its scratch.
  std::function<Tensor(int output, const Tensor& type)> allocator;
  /// While a graph is being made: lowers a body for these input types.
  std::function<void(const char* attribute, std::span<const Tensor> inputs)> lower_body;

 private:
  std::vector<const TenonTensor*> input_list_;
  std::vector<const TenonTensor*> output_list_;
  TenonPrepared prepared_ = {};
  bool is_prepared_ = false;
};

/// An output as a shape rule finds it.
Tensor without_shape(const Tensor& type);

/// Checks that a tensor has the type and the shape that were inferred for it.
bool is_compatible(const Tensor& found, const Tensor& expected);

/// ", with the inputs 'x' float32[2, 3], ...", for errors.
std::string describe_inputs(const ir::Node& node, std::span<const Tensor* const> operands);

/// The node, its inputs, and the pack of its kernel if that is not the op's.
std::string describe(const Call& call);

}  // namespace tenon
