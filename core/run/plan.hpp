// A program, for one set of input shapes: shape arithmetic folded, kernels prepared, and every value placed.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include <optional>
#include "core/run/arena.hpp"
#include "core/run/program.hpp"

namespace tenon {

/// One thread uses a plan at a time. plan_steps.cpp finds its steps, plan_memory.cpp places its values,
/// plan_limit.cpp keeps it within a memory limit, and plan.cpp runs it.
class Plan {
 public:
  explicit Plan(const Program& program);

  bool fits(std::span<const Tensor* const> feeds) const;
  /// Makes it a plan for the shapes of these feeds. Only what depends on a size that has changed is inferred and
  /// prepared again. After a failure the plan is of no more use.
  void fit(std::span<const Tensor* const> feeds);

  size_t host_bytes() const { return host_layout_.bytes(); }
  size_t device_bytes() const { return device_layout_.bytes(); }
  size_t parked_bytes() const { return parked_layout_.bytes(); }
  std::vector<Tensor> run(std::span<const Tensor* const> feeds, uint64_t key, const Arenas& arenas);

 private:
  class StepFinder;
  class Placer;

  /// Where a value's elements are.
  enum class Storage : uint8_t {
    placed,   ///< in a block
    known,    ///< in its tensor, since before the run
    dynamic,  ///< in memory of its own, made in the run
  };

  struct Step {
    Step(const Program::Instruction& source, std::vector<const Tensor*> operands, const std::vector<Tensor*>& results)
        : instruction(source), call(*source.node, std::move(operands), results) {}

    const Program::Instruction& instruction;
    /// Its shapes are known only in the run, which infers and prepares again whenever they differ from `seen`.
    bool deferred = false;
    bool plain = false;  ///< has its kernel prepared and all its memory in place
    bool is_needed = false;
    uint64_t aliases = 0;  ///< a hash of what its kernel last said of its memory
    Reservation scratch = {};
    Call call;
    std::vector<Tensor> seen;
    std::vector<Tensor> output_types;
    std::vector<int> releases;  ///< dynamic values that it is the last to read
  };

  /// What the last fit made of a step.
  enum class Outcome : uint8_t {
    open,  ///< nothing that the next one could keep
    folded,
    inferred,  ///< with all its outputs placed
  };

  /// Memory that one or more values share, as views or one after another.
  struct Block {
    enum class Home { arena, feed, result };

    Reservation space;
    Home home = Home::arena;
    int index = -1;  ///< of the feed or the output
    bool on_device = false;
    bool is_parked = false;
    int outer = -1;  ///< the block of which it is a part, as a concatenation's input is of its output
    size_t outer_offset = 0;
    bool can_resize = true;   ///< each of its values fills it, and no decision turned on its size
    int overwritten_at = -1;  ///< the latest step with an output that takes it over
  };

  /// A placed value, in an outermost block; or among known_views_, in the value that `block` numbers.
  struct Binding {
    int value;
    int block;
    size_t offset;
  };

  /// Steps [first, last) only launch work on the device, which can replay them.
  struct Segment {
    size_t first;
    size_t last;
    std::shared_ptr<void> recording;
    int failed_recordings = 0;
  };

  bool is_dynamic(int value) const { return storage_[value] == Storage::dynamic; }
  /// Returns the placed values whose shapes changed, unless more than sizes did.
  std::optional<std::vector<int>> find_steps(std::span<const Tensor* const> feeds);
  /// False if the values no longer fit the blocks that they share.
  bool resize_blocks(const std::vector<int>& values);
  void place_values();
  void lay_out_arenas();
  void keep_to(const MemoryLimit& limit);
  size_t bytes_held_by(const Step& step, bool on_device) const;
  void find_segments();
  void check_aliasing() const;

  void bind(const Binding& binding, const Tensor& memory, size_t offset = 0);
  void bind_arenas(const Arenas& arenas);
  std::vector<Tensor> bind_call(std::span<const Tensor* const> feeds);
  void run_steps(size_t first, size_t last);
  void run_segments();
  void try_recording(Segment& segment);
  void prefetch_next_phase(size_t index) const;
  void blame_step(std::span<const Tensor* const> feeds);
  void run_step(Step& step);
  void run_fenced(Step& step);
  void refresh(Step& step);
  void apply_updates(std::span<const Tensor* const> feeds);

  const Program& program_;
  std::vector<Tensor> tensors_;    ///< by value
  std::vector<Storage> storage_;   ///< by value
  std::deque<Step> all_steps_;     ///< by instruction
  std::vector<Outcome> outcomes_;  ///< by instruction
  std::vector<bool> is_wanted_;    ///< by value: a step has to make it
  std::vector<Step*> needed_;      ///< those that run, and those that only make views
  std::vector<Step*> steps_;       ///< those that run
  std::vector<Segment> segments_;

  std::vector<Block> blocks_;
  std::vector<Binding> arena_bindings_;
  std::vector<Binding> call_bindings_;  ///< in feeds and results, which move with every call
  std::vector<Binding> known_views_;
  std::vector<int> value_blocks_;   ///< by value: its outermost block, or -1
  std::vector<int> result_blocks_;  ///< by output: the block that the caller gets, or -1
  std::vector<std::pair<int, int>> copied_updates_;
  bool stage_updates_ = false;  ///< a variable's new value is another variable's old one
  ArenaLayout host_layout_;
  ArenaLayout device_layout_;
  ArenaLayout parked_layout_;

  int arena_generation_ = 0;           ///< to which the values are bound; 0 is none
  bool has_run_in_place_ = false;      ///< since anything on the device last moved
  std::span<const std::byte> fenced_;  ///< the arena, if AddressSanitizer keeps each step to its own part of it
  uint64_t key_ = 0;
};

}  // namespace tenon
