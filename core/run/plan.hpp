// A program, for one set of input shapes: shape arithmetic folded, kernels prepared, and every value placed.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "core/run/arena.hpp"
#include "core/run/program.hpp"

namespace tenon {

/// The memory that all plans of one executor share.
struct Arenas {
  Tensor host;
  Tensor device;
  int generation = 0;  ///< counts how often either has moved
};

/// One thread runs a plan at a time. plan_build.cpp makes it, and plan.cpp runs it.
class Plan {
 public:
  Plan(const Program& program, std::span<const Tensor* const> feeds);

  bool fits(std::span<const Tensor* const> feeds) const;
  size_t host_bytes() const { return host_bytes_; }
  size_t device_bytes() const { return device_bytes_; }
  std::vector<Tensor> run(std::span<const Tensor* const> feeds, uint64_t key, const Arenas& arenas);

 private:
  class Builder;

  struct Step {
    Step(const ir::Node& node, std::vector<const Tensor*> operands, const std::vector<Tensor*>& results)
        : call(node, std::move(operands), results) {}

    Call call;
    /// Its shapes are known only in the run, which infers and prepares again whenever they differ from `seen`.
    bool deferred = false;
    bool plain = false;  ///< has its kernel prepared and all its memory in place
    std::vector<Tensor> seen;
    std::vector<Tensor> output_types;
    std::vector<int> releases;  ///< values of data-dependent size that it is the last to read
    Reservation scratch = {};
  };

  /// Memory that one or more values share, as views or one after another.
  struct Block {
    enum class Home { arena, feed, result };

    Reservation space;
    Home home = Home::arena;
    int index = -1;  ///< of the feed or the output
    bool on_device = false;
    std::vector<std::pair<int, size_t>> values;  ///< with their offsets
    int outer = -1;  ///< the block of which it is a part, as a concatenation's input is of its output
    size_t outer_offset = 0;
  };

  /// Steps [first, last) only launch work on the device, which can replay them.
  struct Segment {
    size_t first;
    size_t last;
    std::shared_ptr<void> recording;
  };

  void bind(const Block& block, const Tensor& memory, size_t offset = 0);
  void run_steps(size_t first, size_t last);
  void run_segments();
  void blame_step(std::span<const Tensor* const> feeds);
  void run_step(Step& step);
  void run_fenced(Step& step);
  void refresh(Step& step);
  void apply_updates(std::span<const Tensor* const> feeds);

  const Program& program_;
  std::vector<Tensor> tensors_;  ///< by value
  std::vector<bool> dynamic_;    ///< by value: it has memory of its own, made in the run
  std::deque<Step> all_steps_;
  std::vector<Step*> steps_;  ///< those that run
  std::vector<Block> arena_blocks_;
  std::vector<Block> call_blocks_;  ///< feeds and results, which move with every call
  std::vector<std::pair<int, int>> copied_updates_;
  bool stage_updates_ = false;  ///< a variable's new value is another variable's old one
  std::vector<Segment> segments_;
  bool has_run_in_place_ = false;  ///< since anything on the device last moved
  size_t host_bytes_ = 0;
  size_t device_bytes_ = 0;
  int arena_generation_ = 0;
  std::span<const std::byte> fenced_;  ///< the arena, if AddressSanitizer keeps each step to its own part of it
  uint64_t key_ = 0;
};

}  // namespace tenon
