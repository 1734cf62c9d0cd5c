#include "core/run/plan.hpp"

#include <cstring>
#include <utility>

#include "core/run/profile.hpp"
#include "core/support/text.hpp"

namespace tenon {
namespace {

// A deferred step remembers the values that its preparation read, if they are no larger than this.
constexpr size_t most_remembered_bytes = 4096;

bool is_unchanged(const Tensor* now, const Tensor& seen) {
  return now == nullptr || (now->has_shape() && seen.has_shape() && now->shape() == seen.shape() &&
                            (seen.raw() == nullptr || std::memcmp(now->raw(), seen.raw(), seen.bytes()) == 0));
}

/// Times `run`, which hides the profile from the bodies that it runs.
template <class F>
void record(Profile& profile, const ir::Node& node, F run) {
  const std::unique_ptr<Profile, void (*)(Profile*)> resume(std::exchange(Profile::active, nullptr),
                                                            [](Profile* paused) { Profile::active = paused; });
  const Profile::Clock::time_point start = Profile::Clock::now();
  run();
  const Profile::Clock::duration length = Profile::Clock::now() - start;
  profile.events.push_back({qualified(node.domain, node.op_type), node.origin->label, start, length});
}

}  // namespace

thread_local Profile* Profile::active = nullptr;

bool Plan::fits(std::span<const Tensor* const> feeds) const {
  for (size_t v = 0; v < feeds.size(); ++v) {
    const Tensor& feed = *feeds[v];
    const bool same =
        dynamic_[v] ? is_compatible(feed, program_.values[v]->type)
                    : feed.has_shape() && feed.dtype() == tensors_[v].dtype() && feed.shape() == tensors_[v].shape();
    if (!same) return false;
  }
  return true;
}

void Plan::bind(const Block& block, const std::byte* start) {
  for (const auto& [value, offset] : block.values) tensors_[value].bind(start + offset);
}

std::vector<Tensor> Plan::run(std::span<const Tensor* const> feeds, uint64_t key, std::byte* arena) {
  key_ = key;
  if (std::exchange(arena_, arena) != arena) {
    for (const Block& block : arena_blocks_) bind(block, arena + block.space.offset);
    for (Step* step : steps_) step->call.scratch = arena + step->scratch.offset;
  }
  std::vector<Tensor> results(program_.outputs.size());
  for (const Block& block : call_blocks_) {
    if (block.home == Block::Home::result) {
      const Tensor& type = tensors_[program_.outputs[block.index]];
      results[block.index] = Tensor(type.dtype(), type.shape());
    }
    bind(block, block.home == Block::Home::result ? results[block.index].raw() : feeds[block.index]->raw());
  }
  for (size_t v = 0; v < feeds.size(); ++v) {
    if (dynamic_[v]) tensors_[v] = *feeds[v];
  }

  Profile* const profile = Profile::active;
  for (Step* step : steps_) {
    const ir::Node& node = step->call.graph_node();
    within([&] { return describe(node) + describe_inputs(node, step->call.operands); },
           [&] {
             if (profile == nullptr) return run_step(*step);
             record(*profile, node, [&] { run_step(*step); });
           });
  }

  for (size_t i = 0; i < results.size(); ++i) {
    const int v = program_.outputs[i];
    if (!results[i].owner()) results[i] = tensors_[v].owned();
  }
  apply_updates(feeds);
  for (const int v : program_.outputs) {
    if (dynamic_[v]) tensors_[v] = {};
  }
  for (size_t v = 0; v < feeds.size(); ++v) {
    if (dynamic_[v]) tensors_[v] = {};
  }
  return results;
}

void Plan::run_step(Step& step) {
  Call& call = step.call;
  if (step.plain) return call.run();
  if (step.deferred &&
      (step.seen.empty() || !std::equal(call.operands.begin(), call.operands.end(), step.seen.begin(), is_unchanged))) {
    refresh(step);
  } else {
    for (int i = 0; i < call.output_count; ++i) {
      if (call.output(i) != nullptr && !call.fixed[i]) *call.output(i) = step.output_types[i];
    }
    call.run_alone();
  }
  for (const int v : step.releases) tensors_[v] = {};
}

/// Infers, prepares and runs a deferred step, and notes what that depended on.
void Plan::refresh(Step& step) {
  Call& call = step.call;
  const ir::Node& node = call.graph_node();
  call.release_kernel();
  for (int i = 0; i < call.output_count; ++i) {
    if (call.output(i) == nullptr || call.fixed[i]) continue;
    const Tensor& inferred = node.outputs[i]->type;
    *call.output(i) = Tensor::of_type(inferred.dtype());
    call.output(i)->set_kind(inferred.abi()->kind, inferred.abi()->flags & TENON_IS_OPTIONAL);
  }
  call.infer();
  for (int i = 0; i < call.output_count; ++i) {
    if (call.output(i) != nullptr && !call.fixed[i])
      *call.output(i) = step.output_types[i] = Tensor::of_type(*call.output(i)->abi());
  }
  call.run_alone();

  step.seen.clear();
  for (const Tensor* operand : call.operands)
    step.seen.push_back(operand != nullptr ? Tensor::of_type(*operand->abi()) : Tensor());
  for (const int i : call.values_read) {
    const Tensor& read = *call.operands[i];
    step.seen[i] = read.has_value() && read.bytes() <= most_remembered_bytes ? read.clone() : Tensor();
  }
}

void Plan::apply_updates(std::span<const Tensor* const> feeds) {
  std::vector<Tensor> staged;
  for (const auto& [variable, v] : copied_updates_) {
    require(is_compatible(tensors_[v], *feeds[variable]), "the variable '", program_.values[variable]->name, "' is ",
            *feeds[variable], ", but its new value is ", tensors_[v]);
    if (stage_updates_) staged.push_back(tensors_[v].clone());
  }
  for (size_t i = 0; i < copied_updates_.size(); ++i) {
    const auto& [variable, v] = copied_updates_[i];
    const Tensor& value = stage_updates_ ? staged[i] : tensors_[v];
    std::memcpy(feeds[variable]->raw(), value.raw(), value.bytes());
  }
}

}  // namespace tenon
