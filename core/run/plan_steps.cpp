// Which steps a plan has for its shapes, and their kernels.
#include <cstring>
#include <utility>

#include "core/run/plan.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/device.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

// What follows from the shapes alone is computed once per plan, unless it would make cached plans large.
constexpr size_t most_folded_bytes = size_t{64} << 10;

template <class F>
bool every_result(const Call& call, F test) {
  for (int i = 0; i < call.output_count; ++i) {
    if (call.output(i) != nullptr && !test(*call.output(i))) return false;
  }
  return true;
}

bool have_one_shape(const Tensor& a, const Tensor& b) {
  return a.has_shape() && b.has_shape() && a.shape() == b.shape();
}

/// For two tensors of one type and shape. Those on a device cannot be compared here.
bool have_same_elements(const Tensor& a, const Tensor& b) {
  return a.device() == nullptr && std::memcmp(a.raw(), b.raw(), a.bytes()) == 0;
}

uint64_t hash_of_aliases(const Call& call) {
  uint64_t hash = call.has_run() ? 1 : 0;
  for (const std::vector<Alias>* list : {&call.views, &call.overwrites, &call.embeddings}) {
    hash = mix(hash, list->size());
    for (const Alias& alias : *list) hash = mix(mix(mix(hash, alias.output), alias.input), alias.offset);
  }
  return hash;
}

}  // namespace

class Plan::StepFinder {
 public:
  explicit StepFinder(Plan& plan) : plan_(plan), program_(plan.program_), is_stale_(program_.instructions.size()) {}

  std::optional<std::vector<int>> find(std::span<const Tensor* const> feeds) {
    take_feeds(feeds);
    std::vector<Step*> inferred;
    for (size_t i = 0; i < is_stale_.size(); ++i) {
      Outcome& outcome = plan_.outcomes_[i];
      if (!is_stale_[i] && outcome != Outcome::open) continue;
      const Outcome earlier =
          std::exchange(outcome, at_step(*inferred.emplace_back(&plan_.all_steps_[i]), &StepFinder::infer));
      if (outcome != earlier || outcome == Outcome::open) keeps_structure_ = false;
    }
    if (!keeps_structure_) find_needed();
    const std::vector<Step*>& unsure = keeps_structure_ ? inferred : plan_.needed_;
    for (Step* step : unsure) {
      if (step->is_needed) ready(*step);
    }
    if (keeps_structure_) return std::move(resized_);
    plan_.steps_ = plan_.needed_;
    std::erase_if(plan_.steps_, [](const Step* step) { return step->plain && !step->call.has_run(); });
    return std::nullopt;
  }

 private:
  Tensor& tensor(int value) { return plan_.tensors_[value]; }
  bool is_known(int value) const { return plan_.storage_[value] == Storage::known; }

  template <class Result>
  Result at_step(Step& step, Result (StepFinder::*work)(Step&)) {
    return within([&] { return describe(step.call); }, [&] { return (this->*work)(step); });
  }

  void note_change(int value) {
    for (const int user : program_.users[value]) is_stale_[user] = true;
    if (plan_.storage_[value] == Storage::placed) resized_.push_back(value);
  }

  /// Rules would take the last run's memory for known data.
  void unbind(const std::vector<int>& values) {
    for (const int v : values) {
      if (v >= 0 && !is_known(v)) tensor(v).bind(nullptr);
    }
  }

  void take_feeds(std::span<const Tensor* const> feeds) {
    for (int v = 0; v < std::ssize(feeds); ++v) {
      const ir::Value& value = *program_.values[v];
      const Tensor& feed = *feeds[v];
      const bool fits_still =
          !plan_.is_dynamic(v) && feed.dtype() == value.type.dtype() && have_one_shape(tensor(v), feed);
      if (fits_still) continue;
      require(is_compatible(feed, value.type), "the input '", value.name, "' is ", feed, ", but ", value.type,
              " is expected");
      tensor(v) = Tensor::of_type(plan_.is_dynamic(v) ? *value.type.abi() : *feed.abi());
      note_change(v);
    }
  }

  /// Infers a step's outputs, and computes them if they follow from the shapes alone.
  Outcome infer(Step& step) {
    const Program::Instruction& instruction = step.instruction;
    Call& call = step.call;
    reset(step);
    const auto is_dynamic = [&](int v) { return v >= 0 && plan_.is_dynamic(v); };
    step.deferred = !call.infer() || std::ranges::any_of(instruction.inputs, is_dynamic);

    bool folded = call.output_count > 0 && every_result(call, std::mem_fn(&Tensor::has_value));
    const auto is_small = [](const Tensor& made) { return made.has_shape() && made.bytes() <= most_folded_bytes; };
    if (!folded && !step.deferred && instruction.may_fold &&
        std::ranges::all_of(instruction.reads, [&](int v) { return is_known(v); }) && every_result(call, is_small)) {
      call.run_alone();
      call.release_kernel();
      folded = true;
    }
    for (int i = 0; i < call.output_count; ++i) {
      if (instruction.outputs[i] >= 0) call.fixed[i] = settle(instruction.outputs[i], folded, earlier_[i]);
    }
    if (folded) return Outcome::folded;
    return step.deferred || std::ranges::any_of(instruction.outputs, is_dynamic) ? Outcome::open : Outcome::inferred;
  }

  /// Forgets what was found of a step, and moves its outputs to earlier_.
  void reset(Step& step) {
    unbind(step.instruction.inputs);
    step.call.release_kernel();
    step.plain = false;
    step.seen.clear();
    step.output_types.clear();
    const std::vector<int>& outputs = step.instruction.outputs;
    if (earlier_.size() < outputs.size()) earlier_.resize(outputs.size());
    for (int i = 0; i < std::ssize(outputs); ++i) {
      const int v = outputs[i];
      if (v < 0) continue;
      if (!is_known(v)) tensor(v).bind(nullptr);
      earlier_[i] = std::exchange(tensor(v), without_shape(program_.values[v]->type));
      step.call.set_output(i, &tensor(v));
      step.call.fixed[i] = false;
    }
  }

  /// Decides where an inferred value is stored, and returns whether its shape and memory are settled.
  bool settle(int v, bool folded, Tensor& earlier) {
    Tensor& made = tensor(v);
    if (!folded && made.raw() != nullptr) made = Tensor::of_type(*made.abi());
    const bool can_place = made.has_shape() && made.dtype() != DType::string;
    const Storage storage = folded ? Storage::known : can_place ? Storage::placed : Storage::dynamic;
    const bool stays = std::exchange(plan_.storage_[v], storage) == storage && storage != Storage::dynamic;
    if (stays && have_one_shape(made, earlier) && (!folded || have_same_elements(made, earlier))) {
      made = std::move(earlier);  // kernels that stay prepared may point at its data
    } else {
      note_change(v);
    }
    return storage != Storage::dynamic;
  }

  /// Leaves out the steps of which only the shapes mattered.
  void find_needed() {
    std::vector<bool>& is_wanted = plan_.is_wanted_;
    is_wanted.assign(program_.values.size(), false);
    for (const int v : program_.outputs) is_wanted[v] = true;
    for (const auto& [variable, v] : program_.updates) is_wanted[v] = true;
    plan_.needed_.clear();
    for (size_t index = program_.instructions.size(); index-- > 0;) {
      const Program::Instruction& instruction = program_.instructions[index];
      Step& step = plan_.all_steps_[index];
      const bool is_read = std::ranges::any_of(instruction.outputs, [&](int v) { return v >= 0 && is_wanted[v]; });
      step.is_needed = plan_.outcomes_[index] != Outcome::folded && (is_read || instruction.has_effect);
      if (!step.is_needed) continue;
      plan_.needed_.push_back(&step);
      for (const int v : instruction.reads) is_wanted[v] = true;
      for (const int v : instruction.inputs) {
        if (v >= 0 && plan_.is_dynamic(v)) is_wanted[v] = true;
      }
    }
    std::ranges::reverse(plan_.needed_);
  }

  /// Drops the optional outputs that nothing reads, and prepares the kernel unless it still serves.
  void ready(Step& step) {
    for (const int i : step.instruction.optional_outputs) {
      const int v = step.instruction.outputs[i];
      Tensor* wanted = v >= 0 && plan_.is_wanted_[v] ? &tensor(v) : nullptr;
      if (step.call.output(i) != wanted) step.plain = false;
      step.call.set_output(i, wanted);
    }
    if (step.plain) return;
    at_step(step, &StepFinder::prepare);
    const uint64_t aliases = hash_of_aliases(step.call);
    if (std::exchange(step.aliases, aliases) != aliases || !step.plain) keeps_structure_ = false;
    if (!step.plain) plan_.outcomes_[&step.instruction - program_.instructions.data()] = Outcome::open;
  }

  void prepare(Step& step) {
    Call& call = step.call;
    unbind(step.instruction.inputs);
    bool all_fixed = true;
    for (int i = 0; i < call.output_count; ++i) {
      const Tensor* made = call.output(i);
      all_fixed = all_fixed && (made == nullptr || call.fixed[i]);
      if (made != nullptr && call.fixed[i] && made->bytes() > static_cast<size_t>(max_tensor_bytes())) {
        fail("its output of ", *made, " is too large for this machine's ", max_tensor_bytes(), " bytes of memory");
      }
    }
    call.release_kernel();
    if (!step.deferred && !call.outputs_are_empty()) step.deferred = !call.prepare();
    step.plain = !step.deferred && all_fixed;
    step.scratch.bytes = step.plain && call.has_run() ? call.scratch_bytes() : 0;
    if (step.plain) return;
    for (const int v : step.instruction.outputs) step.output_types.push_back(v >= 0 ? tensor(v) : Tensor());
  }

  Plan& plan_;
  const Program& program_;
  std::vector<bool> is_stale_;  // by instruction: an input has changed
  std::vector<int> resized_;
  bool keeps_structure_ = !plan_.needed_.empty();  // the same steps run, and share memory as they did
  std::vector<Tensor> earlier_;  // the outputs of the step that is being inferred, as the last fit left them
};

Plan::Plan(const Program& program)
    : program_(program),
      tensors_(program.values.size()),
      storage_(program.values.size()),
      outcomes_(program.instructions.size()) {
  for (size_t v = 0; v < tensors_.size(); ++v) {
    const ir::Value& value = *program.values[v];
    if (v < program.feed_count) {
      if (value.type.is_sequence() || value.type.is_optional()) storage_[v] = Storage::dynamic;
    } else if (value.is_constant()) {
      tensors_[v] = value.type;
      storage_[v] = Storage::known;
    }
  }
  const auto tensor_of = [&](int v) { return v >= 0 ? &tensors_[v] : nullptr; };
  for (const Program::Instruction& instruction : program.instructions) {
    std::vector<const Tensor*> operands(instruction.inputs.size());
    std::vector<Tensor*> results(instruction.outputs.size());
    std::ranges::transform(instruction.inputs, operands.begin(), tensor_of);
    std::ranges::transform(instruction.outputs, results.begin(), tensor_of);
    Call& call = all_steps_.emplace_back(instruction, std::move(operands), results).call;
    call.runtime = instruction.runtime;
    call.run_key = &key_;
  }
}

std::optional<std::vector<int>> Plan::find_steps(std::span<const Tensor* const> feeds) {
  return StepFinder(*this).find(feeds);
}

/// A launch can be replayed if it is the same in every run: it is not random, and what it reads on the host is fixed.
void Plan::find_segments() {
  segments_.clear();
  if (program_.device() == nullptr || !program_.device()->can_record()) return;
  const auto is_fixed = [&](int v) { return tensors_[v].device() != nullptr || storage_[v] == Storage::known; };
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Program::Instruction& instruction = steps_[i]->instruction;
    const bool launches = steps_[i]->plain && instruction.runtime->device != nullptr;
    if (!launches || instruction.node->has(TENON_OP_RANDOM | TENON_OP_COLLECTIVE)) continue;
    if (!std::ranges::all_of(instruction.reads, is_fixed)) continue;
    if (segments_.empty() || segments_.back().last != i) segments_.push_back({i, i});
    ++segments_.back().last;
  }
}

}  // namespace tenon
