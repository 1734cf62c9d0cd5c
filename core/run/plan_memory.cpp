// Where a plan's values lie: as views, in place, inside a concatenation, or in a block of their own.
#include <limits>

#include "core/run/plan.hpp"
#include "core/tensor/memory.hpp"

namespace tenon {

class Plan::Placer {
 public:
  explicit Placer(Plan& plan)
      : plan_(plan),
        program_(plan.program_),
        steps_(plan.needed_),
        blocks_(plan.blocks_),
        places_(program_.values.size()) {}

  void place() {
    blocks_.clear();
    for (int v = 0; v < std::ssize(places_); ++v) places_[v].root = v;
    for (int v = 0; v < static_cast<int>(program_.feed_count); ++v) {
      if (is_placed(v)) places_[v].block = add_block(v, {tensor(v).bytes()}, Block::Home::feed, v);
    }
    find_lifetimes();
    for (int index = 0; index < std::ssize(steps_); ++index) place_outputs(index);
    place_results();
    list_bindings();
  }

 private:
  static constexpr int forever = std::numeric_limits<int>::max();

  struct Place {
    int root = -1;  ///< the value whose memory it is a view of, or itself
    size_t offset = 0;
    int last_step = -1;  ///< of a root: the last that reads it or its views
    int block = -1;      ///< of a root
    int update = -1;     ///< of a variable: its new value
  };

  Tensor& tensor(int value) const { return plan_.tensors_[value]; }
  Place& root_of(int value) { return places_[places_[value].root]; }
  bool is_placed(int value) const { return value >= 0 && plan_.storage_[value] == Storage::placed; }
  int block_of(int value) { return is_placed(value) ? root_of(value).block : -1; }

  int outermost(int block) const {
    while (block >= 0 && blocks_[block].outer >= 0) block = blocks_[block].outer;
    return block;
  }

  int add_block(int value, Reservation space, Block::Home home = Block::Home::arena, int index = -1) {
    blocks_.push_back({space, home, index, tensor(value).device() != nullptr});
    return static_cast<int>(blocks_.size()) - 1;
  }

  void follow_views(const Step& step) {
    for (const Alias& view : step.call.views) {
      if (step.call.output(view.output) == nullptr) continue;
      const Place& from = places_[step.instruction.inputs[view.input]];
      Place& place = places_[step.instruction.outputs[view.output]];
      place.root = from.root;
      place.offset = from.offset + view.offset;
    }
  }

  void find_lifetimes() {
    for (int index = 0; index < std::ssize(steps_); ++index) {
      Step& step = *steps_[index];
      if (step.plain) follow_views(step);
      if (step.instruction.has_effect) last_effect_ = index;
      step.scratch.first_step = index;
      step.scratch.last_step = index;
      step.releases.clear();
      for (const int v : step.instruction.reads) root_of(v).last_step = index;
      for (const int v : step.instruction.inputs) {
        if (v >= 0 && plan_.is_dynamic(v)) root_of(v).last_step = index;
      }
      for (const int v : step.instruction.outputs) {
        if (v >= 0) root_of(v).last_step = index;
      }
    }
    for (const int v : program_.outputs) root_of(v).last_step = forever;
    for (const auto& [variable, v] : program_.updates) {
      root_of(v).last_step = forever;
      places_[variable].update = v;
    }
    for (int v = 0; v < std::ssize(places_); ++v) {
      const int last = places_[v].last_step;
      if (plan_.is_dynamic(v) && last >= 0 && last != forever) steps_[last]->releases.push_back(v);
    }
  }

  /// A variable takes only its own new value, and not before the last check, so that a refused run leaves it alone.
  bool may_write_feed(int feed, int index, int value) const {
    if (program_.values[feed]->is_donated) return true;
    const int update = places_[feed].update;
    return update >= 0 && places_[update].root == value && index >= last_effect_;
  }

  /// Whether this step is the last reader of the input's memory, and reads it only where it may overwrite it.
  bool can_overwrite(int index, const Alias& alias) {
    const Step& step = *steps_[index];
    const std::vector<int>& inputs = step.instruction.inputs;
    const int from = inputs[alias.input];
    const int to = step.instruction.outputs[alias.output];
    const int taken = block_of(from);
    if (taken < 0) return false;
    const Block& block = blocks_[taken];
    if (root_of(from).last_step != index || block.space.last_step > index) return false;
    if (block.outer >= 0 || block.overwritten_at == index) return false;
    if (block.space.bytes != tensor(from).bytes() || block.space.bytes != tensor(to).bytes()) return false;
    if (block.home == Block::Home::feed && !may_write_feed(block.index, index, to)) return false;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (outermost(block_of(inputs[i])) != taken || !step.instruction.node->reads(i)) continue;
      const auto covers = [&](const Alias& other) { return other.output == alias.output && other.input == i; };
      if (tensor(inputs[i]).bytes() != block.space.bytes || std::ranges::none_of(step.call.overwrites, covers)) {
        return false;
      }
    }
    return true;
  }

  void place_outputs(int index) {
    const Step& step = *steps_[index];
    const std::vector<int>& inputs = step.instruction.inputs;
    const std::vector<int>& outputs = step.instruction.outputs;
    const auto needs_block = [&](int i) {
      const int v = outputs[i];
      return is_placed(v) && places_[v].root == v && places_[v].block < 0 && step.call.output(i) != nullptr;
    };
    for (const Alias& alias : step.call.overwrites) {
      if (!step.plain || !needs_block(alias.output) || !can_overwrite(index, alias)) continue;
      Place& place = places_[outputs[alias.output]];
      place.block = block_of(inputs[alias.input]);
      blocks_[place.block].space.last_step = place.last_step;
      blocks_[place.block].overwritten_at = index;
    }
    const int first_new_block = static_cast<int>(blocks_.size());
    for (int i = 0; i < std::ssize(outputs); ++i) {
      const int v = outputs[i];
      if (needs_block(i)) places_[v].block = add_block(v, {tensor(v).bytes(), index, places_[v].last_step});
    }
    // With other sizes these may run in place after all, so a change of either must be placed afresh.
    for (const Alias& alias : step.call.overwrites) {
      const int from = inputs[alias.input];
      const int to = outputs[alias.output];
      if (block_of(from) < 0 || block_of(to) < 0 || tensor(from).bytes() == tensor(to).bytes()) continue;
      blocks_[block_of(from)].can_resize = false;
      blocks_[block_of(to)].can_resize = false;
    }
    for (const Alias& alias : step.call.embeddings) {
      const int whole = outputs[alias.output];
      if (step.plain && block_of(whole) >= first_new_block) embed(index, inputs[alias.input], whole, alias.offset);
    }
  }

  /// Makes the block of `part` a piece of that of `whole`, if it is the plan's own and kernels' outputs stay aligned.
  void embed(int index, int part, int whole, size_t offset) {
    const int inner_index = block_of(part);
    const int outer_index = block_of(whole);
    if (inner_index < 0 || offset % memory_alignment != 0) return;
    Block& inner = blocks_[inner_index];
    Block& outer = blocks_[outer_index];
    if (inner.home != Block::Home::arena || inner.outer >= 0 || inner.space.bytes != tensor(part).bytes()) return;
    // A part that is a result would have to be copied out instead.
    if (inner.space.last_step == forever || inner.on_device != outer.on_device || inner.overwritten_at == index) return;
    inner.outer = outer_index;
    inner.outer_offset = offset;
    outer.space.first_step = std::min(outer.space.first_step, inner.space.first_step);
    outer.space.last_step = std::max(outer.space.last_step, inner.space.last_step);
  }

  /// An output that fills its block is computed in the memory that the caller gets.
  void place_results() {
    plan_.result_blocks_.assign(program_.outputs.size(), -1);
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      const int v = program_.outputs[i];
      if (block_of(v) < 0 || blocks_[block_of(v)].space.bytes != tensor(v).bytes()) continue;
      Block& block = blocks_[block_of(v)];
      if (block.home == Block::Home::arena) {
        block.home = Block::Home::result;
        block.index = i;
      } else if (block.home == Block::Home::result || !program_.values[block.index]->is_donated) {
        continue;
      }
      plan_.result_blocks_[i] = block_of(v);
    }
    plan_.copied_updates_.clear();
    plan_.stage_updates_ = false;
    for (const auto& [variable, v] : program_.updates) {
      if (block_of(v) == block_of(variable)) continue;
      plan_.copied_updates_.emplace_back(variable, v);
      if (block_of(v) >= 0 && blocks_[block_of(v)].home == Block::Home::feed) plan_.stage_updates_ = true;
    }
  }

  void list_bindings() {
    // A block is made after its parts, so this leaves each part pointing at its outermost block.
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      if (block->outer < 0 || blocks_[block->outer].outer < 0) continue;
      block->outer_offset += blocks_[block->outer].outer_offset;
      block->outer = blocks_[block->outer].outer;
    }
    plan_.arena_bindings_.clear();
    plan_.call_bindings_.clear();
    plan_.known_views_.clear();
    plan_.value_blocks_.assign(places_.size(), -1);
    for (int v = 0; v < std::ssize(places_); ++v) {
      if (!is_placed(v)) continue;
      const Place& place = places_[v];
      if (plan_.storage_[place.root] == Storage::known) plan_.known_views_.push_back({v, place.root, place.offset});
      if (block_of(v) < 0) continue;
      const Binding binding{v, outermost(block_of(v)), blocks_[block_of(v)].outer_offset + place.offset};
      Block& block = blocks_[binding.block];
      if (binding.block != block_of(v) || tensor(v).bytes() != block.space.bytes) block.can_resize = false;
      if (program_.values[v]->is_parked && !block.on_device) block.is_parked = true;
      plan_.value_blocks_[v] = binding.block;
      (block.home == Block::Home::arena ? plan_.arena_bindings_ : plan_.call_bindings_).push_back(binding);
    }
  }

  Plan& plan_;
  const Program& program_;
  const std::vector<Step*>& steps_;
  std::vector<Block>& blocks_;
  std::vector<Place> places_;  // by value
  int last_effect_ = -1;       // the last step that has a side effect, as a check has
};

void Plan::place_values() { Placer(*this).place(); }

/// Every decision about a block that can be resized still holds if all its values have one size again.
bool Plan::resize_blocks(const std::vector<int>& values) {
  std::vector<bool> is_resized(blocks_.size());
  for (const int v : values) {
    const int block = value_blocks_[v];
    if (block < 0) continue;
    if (!blocks_[block].can_resize) return false;
    blocks_[block].space.bytes = tensors_[v].bytes();
    is_resized[block] = true;
  }
  const auto fits_still = [&](const Binding& binding) {
    return !is_resized[binding.block] || tensors_[binding.value].bytes() == blocks_[binding.block].space.bytes;
  };
  return std::ranges::all_of(arena_bindings_, fits_still) && std::ranges::all_of(call_bindings_, fits_still);
}

void Plan::lay_out_arenas() {
  std::vector<Reservation*> on_host;
  std::vector<Reservation*> on_device;
  std::vector<Reservation*> parked;
  for (Block& block : blocks_) {
    if (block.home != Block::Home::arena || block.outer >= 0) continue;
    (block.on_device ? on_device : block.is_parked ? parked : on_host).push_back(&block.space);
  }
  for (Step* step : steps_) {
    if (step->scratch.bytes == 0) continue;
    (step->call.runtime->device != nullptr ? on_device : on_host).push_back(&step->scratch);
  }
  host_layout_.place(on_host);
  device_layout_.place(on_device);
  parked_layout_.place(parked);
}

}  // namespace tenon
