// A lowered graph that can run. Each calling thread borrows an executor, with an arena and a cache of plans.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "core/packs/registry.hpp"
#include "core/run/call.hpp"
#include "core/run/memory_limit.hpp"

namespace tenon {

class Program {
 public:
  /// A node with its operands as numbers; -1 is absent.
  struct Instruction {
    const ir::Node* node;
    NodeRuntime* runtime;
    std::vector<int> inputs;
    std::vector<int> outputs;
    std::vector<int> reads;             ///< the inputs whose elements matter
    std::vector<int> optional_outputs;  ///< positions of those that its kernel makes only if they are read
    bool has_effect = false;
    bool may_fold = false;
  };

  /// A node without a kernel is an error.
  Program(std::shared_ptr<const ir::Graph> graph, std::shared_ptr<const Registry> registry,
          std::shared_ptr<Device> stream, std::shared_ptr<MemoryLimit> limit = nullptr);
  ~Program();

  /// `feeds` are the graph's inputs and then its captures. Only variables and donated ones are written. `key` seeds the
  /// random ops. Outputs of data-dependent size may share their data with constants, feeds or each other.
  std::vector<Tensor> run(std::span<const Tensor* const> feeds, uint64_t key) const;

  const ir::Graph& graph() const { return *graph_; }
  /// Null on the CPU.
  Device* device() const { return device_.get(); }
  /// Null without one.
  MemoryLimit* limit() const { return limit_.get(); }

  std::vector<const ir::Value*> values;  ///< the feeds first
  size_t feed_count = 0;
  std::vector<Instruction> instructions;
  std::vector<std::vector<int>> users;  ///< by value: the instructions of which it is an input
  std::vector<int> outputs;
  std::vector<std::pair<int, int>> updates;  ///< a variable and its new value

 private:
  class Executor;

  void prepare_runtime(const ir::Node& node, NodeRuntime& runtime) const;

  std::shared_ptr<Device> device_;  // outlives the kernels that are prepared on it
  std::shared_ptr<MemoryLimit> limit_;
  std::shared_ptr<const ir::Graph> graph_;
  std::shared_ptr<const Registry> registry_;
  std::deque<NodeRuntime> runtimes_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Executor>> idle_;
};

}  // namespace tenon
