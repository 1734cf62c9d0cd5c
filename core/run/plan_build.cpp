#include <limits>

#include "core/run/plan.hpp"
#include "core/tensor/device.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// What follows from the shapes alone is computed once per plan, unless it would make cached plans large.
constexpr size_t most_folded_bytes = size_t{64} << 10;
constexpr int forever = std::numeric_limits<int>::max();

}  // namespace

class Plan::Builder {
 public:
  explicit Builder(Plan& plan) : plan_(plan), program_(plan.program_), places_(program_.values.size()) {}

  void build(std::span<const Tensor* const> feeds) {
    start(feeds);
    for (const Program::Instruction& instruction : program_.instructions) infer(instruction);
    find_needed();
    for (size_t i = 0; i < live_.size(); ++i) at_step(*live_[i].step, [&] { prepare(static_cast<int>(i)); });
    find_lifetimes();
    for (size_t i = 0; i < live_.size(); ++i) place_outputs(static_cast<int>(i));
    place_results();
    lay_out();
    find_segments();
  }

 private:
  struct Place {
    bool known = false;  ///< its data is there when the plan is made
    bool read = false;
    bool shape_read = false;
    int root = -1;  ///< the value whose memory it is a view of, or itself
    size_t offset = 0;
    int last_step = -1;  ///< of a root: the last that reads it or its views
    int block = -1;      ///< of a root
  };

  struct Planned {
    const Program::Instruction* instruction;
    Step* step;
  };

  Tensor& tensor(int value) { return plan_.tensors_[value]; }
  bool is_placed(int value) const { return value >= 0 && !places_[value].known && !plan_.dynamic_[value]; }
  int block_of(int value) const { return is_placed(value) ? places_[places_[value].root].block : -1; }

  template <class F>
  static void at_step(const Step& step, F f) {
    within([&] { return describe(step.call); }, f);
  }

  void start(std::span<const Tensor* const> feeds) {
    for (size_t v = 0; v < places_.size(); ++v) {
      const ir::Value& value = *program_.values[v];
      places_[v].root = static_cast<int>(v);
      if (v < feeds.size()) {
        require(is_compatible(*feeds[v], value.type), "the input '", value.name, "' is ", *feeds[v], ", but ",
                value.type, " is expected");
        plan_.dynamic_[v] = value.type.is_sequence() || value.type.is_optional();
        tensor(v) = Tensor::of_type(plan_.dynamic_[v] ? *value.type.abi() : *feeds[v]->abi());
        if (!plan_.dynamic_[v])
          places_[v].block = add_block({tensor(v).bytes()}, Block::Home::feed, static_cast<int>(v));
      } else if (value.is_constant()) {
        tensor(v) = value.type;
        places_[v].known = true;
      } else {
        tensor(v) = without_shape(value.type);
      }
    }
  }

  /// Infers a node's outputs, and computes them if they follow from the shapes alone.
  void infer(const Program::Instruction& instruction) {
    const ir::Node& node = *instruction.node;
    std::vector<const Tensor*> operands;
    std::vector<Tensor*> results;
    operands.reserve(instruction.inputs.size());
    bool shapes_known = true;
    bool data_known = !node.only_checks && !node.has(ir::impure) && instruction.runtime->bodies.empty() &&
                      instruction.runtime->device == nullptr;
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      const int v = instruction.inputs[i];
      operands.push_back(v >= 0 ? &tensor(v) : nullptr);
      shapes_known = shapes_known && (v < 0 || !plan_.dynamic_[v]);
      data_known = data_known && (!node.reads(i) || places_[v].known);
    }
    for (const int v : instruction.outputs) results.push_back(v >= 0 ? &tensor(v) : nullptr);
    Step& step = plan_.all_steps_.emplace_back(node, std::move(operands), results);
    step.call.runtime = instruction.runtime;
    step.call.run_key = &plan_.key_;
    at_step(step, [&] { step.deferred = !step.call.infer() || !shapes_known; });

    const auto all_results = [&](auto test) {
      return std::all_of(results.begin(), results.end(),
                         [&](const Tensor* made) { return made == nullptr || test(*made); });
    };
    bool folded = !results.empty() && all_results([](const Tensor& made) { return made.has_value(); });
    if (!folded && data_known && !step.deferred &&
        all_results([](const Tensor& made) { return made.has_shape() && made.bytes() <= most_folded_bytes; })) {
      at_step(step, [&] { step.call.run_alone(); });
      folded = true;
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const int v = instruction.outputs[i];
      if (v < 0) continue;
      if (!folded) tensor(v) = Tensor::of_type(*tensor(v).abi());
      places_[v].known = folded;
      plan_.dynamic_[v] = !tensor(v).has_shape() || (!folded && tensor(v).dtype() == DType::string);
      step.call.fixed[i] = !plan_.dynamic_[v];
    }
    if (folded) {
      plan_.all_steps_.pop_back();
    } else {
      live_.push_back({&instruction, &step});
    }
  }

  /// Drops the nodes of which only the shapes mattered, and the optional outputs that nothing reads.
  void find_needed() {
    for (const int v : program_.outputs) places_[v].read = true;
    for (const auto& [variable, v] : program_.updates) places_[v].read = true;
    const auto is_needed = [&](int v) {
      return v >= 0 && (places_[v].read || (places_[v].shape_read && plan_.dynamic_[v]));
    };
    for (auto planned = live_.rbegin(); planned != live_.rend(); ++planned) {
      const auto& [node, inputs, outputs, runtime] = *planned->instruction;
      if (!node->has(TENON_OP_SIDE_EFFECT) && std::none_of(outputs.begin(), outputs.end(), is_needed)) {
        planned->step = nullptr;
        continue;
      }
      for (size_t i = 0; i < outputs.size(); ++i) {
        const bool is_optional =
            node->op->output(i).has(TENON_PARAM_OPTIONAL) && !node->op->output(i).has(TENON_PARAM_VARIADIC);
        if (is_optional && !is_needed(outputs[i])) planned->step->call.drop_output(static_cast<int>(i));
      }
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i] >= 0) (node->reads(i) ? places_[inputs[i]].read : places_[inputs[i]].shape_read) = true;
      }
    }
    std::erase_if(live_, [](const Planned& planned) { return planned.step == nullptr; });
  }

  void prepare(int index) {
    const auto& [instruction, step] = live_[index];
    Call& call = step->call;
    bool all_fixed = true;
    for (int i = 0; i < call.output_count; ++i) {
      const Tensor* made = call.output(i);
      all_fixed = all_fixed && (made == nullptr || call.fixed[i]);
      if (made != nullptr && call.fixed[i] && made->bytes() > static_cast<size_t>(max_tensor_bytes())) {
        fail("its output of ", *made, " is too large for this machine's ", max_tensor_bytes(), " bytes of memory");
      }
    }
    if (!step->deferred && !call.outputs_are_empty()) step->deferred = !call.prepare();
    step->plain = !step->deferred && all_fixed;
    if (!step->plain) {
      for (const int v : instruction->outputs) step->output_types.push_back(v >= 0 ? tensor(v) : Tensor());
      plan_.steps_.push_back(step);
      return;
    }
    for (const Alias& view : call.views) {
      if (call.output(view.output) == nullptr) continue;
      const int from = instruction->inputs[view.input];
      Place& place = places_[instruction->outputs[view.output]];
      place.root = places_[from].root;
      place.offset = places_[from].offset + view.offset;
    }
    if (!call.has_run()) return;
    step->scratch = {call.scratch_bytes(), index, index};
    plan_.steps_.push_back(step);
  }

  void find_lifetimes() {
    for (int index = 0; index < std::ssize(live_); ++index) {
      const auto& [node, inputs, outputs, runtime] = *live_[index].instruction;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const int v = inputs[i];
        if (v >= 0 && (node->reads(i) || plan_.dynamic_[v])) places_[places_[v].root].last_step = index;
      }
      for (const int v : outputs) {
        if (v >= 0) places_[places_[v].root].last_step = index;
      }
    }
    for (const int v : program_.outputs) places_[places_[v].root].last_step = forever;
    for (const auto& [variable, v] : program_.updates) {
      places_[places_[v].root].last_step = forever;
      update_of_[variable] = v;
    }
    for (size_t v = 0; v < places_.size(); ++v) {
      const int last = places_[v].last_step;
      if (plan_.dynamic_[v] && last >= 0 && last != forever) live_[last].step->releases.push_back(static_cast<int>(v));
    }
  }

  int add_block(Reservation space, Block::Home home = Block::Home::arena, int index = -1) {
    blocks_.push_back({space, home, index});
    return static_cast<int>(blocks_.size()) - 1;
  }

  /// Whether this step is the last reader of the input's memory, and reads it only where it may overwrite it. A feed
  /// is written only if it is a variable, with its own new value.
  bool can_overwrite(int index, const Alias& alias) {
    const auto& [instruction, step] = live_[index];
    const int from = instruction->inputs[alias.input];
    const int to = instruction->outputs[alias.output];
    if (!is_placed(from) || places_[places_[from].root].block < 0) return false;
    const Place& root = places_[places_[from].root];
    const Block& block = blocks_[root.block];
    if (root.last_step != index || block.space.last_step > index || block.outer >= 0) return false;
    if (block.space.bytes != tensor(from).bytes() || block.space.bytes != tensor(to).bytes()) return false;
    if (block.home == Block::Home::feed) {
      const auto update = update_of_.find(block.index);
      if (update == update_of_.end() || places_[update->second].root != to) return false;
    }
    const std::vector<Alias>& allowed = step->call.overwrites;
    for (int i = 0; i < std::ssize(instruction->inputs); ++i) {
      if (!instruction->node->reads(i) || places_[instruction->inputs[i]].root != places_[from].root) continue;
      const auto covers = [&](const Alias& other) { return other.output == alias.output && other.input == i; };
      if (tensor(instruction->inputs[i]).bytes() != block.space.bytes ||
          std::none_of(allowed.begin(), allowed.end(), covers))
        return false;
    }
    return true;
  }

  void place_outputs(int index) {
    const auto& [instruction, step] = live_[index];
    const auto needs_block = [&, &call = step->call, &outputs = instruction->outputs](int i) {
      return call.output(i) != nullptr && is_placed(outputs[i]) && places_[outputs[i]].root == outputs[i] &&
             places_[outputs[i]].block < 0;
    };
    if (step->plain) {
      for (const Alias& alias : step->call.overwrites) {
        if (!needs_block(alias.output) || !can_overwrite(index, alias)) continue;
        Place& place = places_[instruction->outputs[alias.output]];
        Place& taken = places_[places_[instruction->inputs[alias.input]].root];
        place.block = taken.block;
        blocks_[place.block].space.last_step = place.last_step;
        taken.last_step = -1;  // so that no second output takes it
      }
    }
    const int first_new_block = static_cast<int>(blocks_.size());
    for (int i = 0; i < step->call.output_count; ++i) {
      if (!needs_block(i)) continue;
      const int v = instruction->outputs[i];
      places_[v].block = add_block({tensor(v).bytes(), index, places_[v].last_step});
    }
    if (!step->plain) return;
    for (const Alias& alias : step->call.embeddings) {
      const int whole = instruction->outputs[alias.output];
      if (block_of(whole) >= first_new_block) embed(instruction->inputs[alias.input], whole, alias.offset);
    }
  }

  /// Makes the block of `part` a piece of that of `whole`, if it is the plan's own and kernels' outputs stay aligned.
  void embed(int part, int whole, size_t offset) {
    const int inner_index = block_of(part);
    const int outer_index = block_of(whole);
    if (inner_index < 0 || offset % memory_alignment != 0) return;
    Block& inner = blocks_[inner_index];
    Block& outer = blocks_[outer_index];
    if (inner.home != Block::Home::arena || inner.outer >= 0 || inner.space.bytes != tensor(part).bytes()) return;
    // A part that is a result would have to be copied out instead.
    if (inner.space.last_step == forever || tensor(part).device() != tensor(whole).device()) return;
    inner.outer = outer_index;
    inner.outer_offset = offset;
    outer.space.first_step = std::min(outer.space.first_step, inner.space.first_step);
    outer.space.last_step = std::max(outer.space.last_step, inner.space.last_step);
  }

  /// An output that fills its block is computed in the memory that the caller gets.
  void place_results() {
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      const int v = program_.outputs[i];
      if (block_of(v) < 0) continue;
      Block& block = blocks_[block_of(v)];
      if (block.home != Block::Home::arena || block.space.bytes != tensor(v).bytes()) continue;
      block.home = Block::Home::result;
      block.index = i;
    }
    for (const auto& [variable, v] : program_.updates) {
      if (block_of(v) == block_of(variable)) continue;
      plan_.copied_updates_.emplace_back(variable, v);
      if (block_of(v) >= 0 && blocks_[block_of(v)].home == Block::Home::feed) plan_.stage_updates_ = true;
    }
  }

  void lay_out() {
    // A block is made after its parts, so this leaves each part pointing at its outermost block.
    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      if (block->outer < 0 || blocks_[block->outer].outer < 0) continue;
      block->outer_offset += blocks_[block->outer].outer_offset;
      block->outer = blocks_[block->outer].outer;
    }
    for (int v = 0; v < std::ssize(places_); ++v) {
      if (!is_placed(v)) continue;
      const Place& place = places_[v];
      if (places_[place.root].known) tensor(v).bind(tensor(place.root), place.offset);
      if (block_of(v) < 0) continue;
      const Block& own = blocks_[block_of(v)];
      Block& block = own.outer >= 0 ? blocks_[own.outer] : blocks_[block_of(v)];
      block.values.emplace_back(v, own.outer_offset + place.offset);
      block.on_device = tensor(v).device() != nullptr;
    }
    for (Block& block : blocks_) {
      if (block.outer >= 0) continue;
      (block.home == Block::Home::arena ? plan_.arena_blocks_ : plan_.call_blocks_).push_back(std::move(block));
    }
    std::vector<Reservation*> on_host;
    std::vector<Reservation*> on_device;
    for (Block& block : plan_.arena_blocks_) (block.on_device ? on_device : on_host).push_back(&block.space);
    for (Step* step : plan_.steps_) {
      if (step->scratch.bytes > 0)
        (step->call.runtime->device != nullptr ? on_device : on_host).push_back(&step->scratch);
    }
    plan_.host_bytes_ = place_in_arena(on_host);
    plan_.device_bytes_ = place_in_arena(on_device);
  }

  /// A launch can be replayed if it is the same in every run: it is not random, and what it reads on the host is fixed.
  void find_segments() {
    if (program_.device() == nullptr || !program_.device()->can_record()) return;
    const auto is_fixed = [&](const Tensor* operand) {
      return operand == nullptr || operand->device() != nullptr || places_[operand - plan_.tensors_.data()].known;
    };
    for (size_t i = 0; i < plan_.steps_.size(); ++i) {
      const Call& call = plan_.steps_[i]->call;
      const ir::Node& node = call.graph_node();
      bool replays =
          plan_.steps_[i]->plain && call.runtime->device != nullptr && !node.has(TENON_OP_RANDOM | TENON_OP_COLLECTIVE);
      for (size_t k = 0; k < call.operands.size(); ++k)
        replays = replays && (!node.reads(k) || is_fixed(call.operands[k]));
      if (!replays) continue;
      if (plan_.segments_.empty() || plan_.segments_.back().last != i) plan_.segments_.push_back({i, i});
      ++plan_.segments_.back().last;
    }
  }

  Plan& plan_;
  const Program& program_;
  std::vector<Place> places_;  // by value
  std::vector<Planned> live_;
  std::vector<Block> blocks_;
  std::unordered_map<int, int> update_of_;
};

Plan::Plan(const Program& program, std::span<const Tensor* const> feeds)
    : program_(program), tensors_(program.values.size()), dynamic_(program.values.size()) {
  Builder(*this).build(feeds);
}

}  // namespace tenon
