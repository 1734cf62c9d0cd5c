#include "core/run/plan.hpp"

#include <cstring>
#include <utility>

#include <cstdlib>
#include "core/packs/host.hpp"
#include "core/support/sanitizer.hpp"
#include "core/tensor/device.hpp"
#include "tenon/profile.hpp"
#include "tenon/support/interruption.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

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
  for (int v = 0; v < std::ssize(feeds); ++v) {
    const Tensor& feed = *feeds[v];
    const bool same =
        is_dynamic(v) ? is_compatible(feed, program_.values[v]->type)
                      : feed.has_shape() && feed.dtype() == tensors_[v].dtype() && feed.shape() == tensors_[v].shape();
    if (!same) return false;
  }
  return true;
}

void Plan::fit(std::span<const Tensor* const> feeds) {
  const std::optional<std::vector<int>> resized = find_steps(feeds);
  if (!resized || !resize_blocks(*resized)) place_values();
  lay_out_arenas();
  if (program_.limit() != nullptr) keep_to(*program_.limit());
  for (const Binding& view : known_views_) bind(view, tensors_[view.block]);
  find_segments();
  arena_generation_ = 0;
}

void Plan::bind(const Binding& binding, const Tensor& memory, size_t offset) {
  Tensor& tensor = tensors_[binding.value];
  const TenonTensor before = *tensor.abi();
  tensor.bind(memory, offset + binding.offset);
  if (before.device != nullptr && (before.data != tensor.raw() || before.offset != tensor.abi()->offset)) {
    has_run_in_place_ = false;
  }
}

void Plan::bind_arenas(const Arenas& arenas) {
  const auto arena = [&](bool on_device) -> const Tensor& { return on_device ? arenas.device : arenas.host; };
  for (const Binding& binding : arena_bindings_) {
    const Block& block = blocks_[binding.block];
    bind(binding, block.is_parked ? arenas.parked : arena(block.on_device), block.space.offset);
  }
  for (Step* step : steps_) {
    if (step->scratch.bytes == 0) continue;
    step->call.set_scratch(arena(step->call.runtime->device != nullptr), step->scratch.offset);
  }
  has_run_in_place_ = false;
}

/// Returns the results, of which those that are computed in place have their memory.
std::vector<Tensor> Plan::bind_call(std::span<const Tensor* const> feeds) {
  std::vector<Tensor> results(program_.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (result_blocks_[i] < 0) continue;
    const Block& block = blocks_[result_blocks_[i]];
    const Tensor& type = tensors_[program_.outputs[i]];
    results[i] = block.home == Block::Home::feed ? feeds[block.index]->view(type.dtype(), type.shape())
                                                 : Tensor(type.dtype(), type.shape());
  }
  for (const Binding& binding : call_bindings_) {
    const Block& block = blocks_[binding.block];
    bind(binding, block.home == Block::Home::result ? results[block.index] : *feeds[block.index]);
  }
  for (int v = 0; v < std::ssize(feeds); ++v) {
    if (is_dynamic(v)) tensors_[v] = *feeds[v];
  }
  return results;
}

std::vector<Tensor> Plan::run(std::span<const Tensor* const> feeds, uint64_t key, const Arenas& arenas) {
  key_ = key;
  const bool has_moved = std::exchange(arena_generation_, arenas.generation) != arenas.generation;
  if (has_moved) bind_arenas(arenas);
  std::vector<Tensor> results = bind_call(feeds);
  static const bool checks_plans = std::getenv("TENON_CHECK_PLANS") != nullptr;
  if (has_moved && checks_plans) check_aliasing();

  if (has_address_sanitizer && program_.device() == nullptr) fenced_ = {arenas.host.raw(), arenas.host.bytes()};
  set_reachable(fenced_.data(), fenced_.size(), false);
  try {
    run_segments();
  } catch (const Error&) {
    if (program_.device() != nullptr) blame_step(feeds);
    throw;
  }
  set_reachable(fenced_.data(), fenced_.size(), true);

  for (size_t i = 0; i < results.size(); ++i) {
    const int v = program_.outputs[i];
    if (!results[i].owner()) results[i] = tensors_[v].owned();
  }
  apply_updates(feeds);
  if (program_.device() != nullptr) program_.device()->synchronize();
  for (const int v : program_.outputs) {
    if (is_dynamic(v)) tensors_[v] = {};
  }
  for (int v = 0; v < std::ssize(feeds); ++v) {
    if (is_dynamic(v)) tensors_[v] = {};
  }
  return results;
}

/// A segment is recorded on its second run, by when its kernels have compiled and allocated what they need.
void Plan::run_segments() {
  const bool replays = std::exchange(has_run_in_place_, true) && Profile::active == nullptr;
  size_t done = 0;
  for (Segment& segment : segments_) {
    if (!replays) {
      segment.recording.reset();
      continue;
    }
    run_steps(std::exchange(done, segment.last), segment.first);
    if (!segment.recording) try_recording(segment);
    segment.recording ? program_.device()->replay(segment.recording.get()) : run_steps(segment.first, segment.last);
  }
  run_steps(done, steps_.size());
}

/// A recording only saves time, and another thread's use of the device may spoil one. If the fault is a kernel's own,
/// it comes again when the kernel is launched directly.
void Plan::try_recording(Segment& segment) {
  constexpr int most_attempts = 3;
  if (segment.failed_recordings == most_attempts) return;
  const Interruption put_off(nullptr);
  try {
    segment.recording = program_.device()->record([&] { run_steps(segment.first, segment.last); });
  } catch (const Error& error) {
    ++segment.failed_recordings;
    log::debug(text("launches could not be recorded, and are made directly: ", error.what()));
  }
}

void Plan::run_steps(size_t first, size_t last) {
  Profile* const profile = Profile::active;
  Interruption* const interruption = Interruption::current();
  if (interruption != nullptr) interruption->look();  // a loop's body may have no steps
  const bool has_phases = program_.limit() != nullptr;
  for (size_t index = first; index < last; ++index) {
    Step* step = steps_[index];
    if (interruption != nullptr) interruption->look();
    if (has_phases) prefetch_next_phase(index);
    const ir::Node& node = step->call.graph_node();
    const auto run_and_wait = [&] {
      run_fenced(*step);
      if (program_.device() != nullptr) program_.device()->synchronize();
    };
    within([&] { return describe(step->call); },
           [&] { profile == nullptr ? run_fenced(*step) : record(*profile, node, run_and_wait); });
  }
}

/// A device reports a kernel's error only when the host next waits for it. So after a failure, the steps run again with
/// a wait after each, for the error to name its node. That stops at a step that must not be repeated.
void Plan::blame_step(std::span<const Tensor* const> feeds) {
  guarded([&] { program_.device()->synchronize(); });  // the next run must not meet an error that is still pending
  if (std::count(storage_.begin(), storage_.begin() + std::ssize(feeds), Storage::dynamic) > 0) return;
  const auto is_variable = [&](const TenonTensor* made) {
    const auto is_made = [&](const Tensor* feed) { return feed->raw() == made->data; };
    return made != nullptr && made->data != nullptr && std::any_of(feeds.begin(), feeds.end(), is_made);
  };
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Call& call = steps_[i]->call;
    const ir::Node& node = call.graph_node();
    if (node.has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE) || node.has_bodies() ||
        std::any_of(call.outputs, call.outputs + call.output_count, is_variable)) {
      return;
    }
    run_steps(i, i + 1);
    within([&] { return describe(node); }, [&] { program_.device()->synchronize(); });
  }
}

/// Under AddressSanitizer, a kernel can reach no more of the arena than its operands, its outputs and its scratch.
void Plan::run_fenced(Step& step) {
  if constexpr (!has_address_sanitizer) return run_step(step);
  const Call& call = step.call;
  const auto open = [&](bool reachable) {
    const auto open_part = [&](const void* start, size_t bytes) {
      if (start >= fenced_.data() && start < fenced_.data() + fenced_.size()) set_reachable(start, bytes, reachable);
    };
    for (size_t i = 0; i < call.operands.size(); ++i) {
      if (call.graph_node().reads(i)) open_part(call.operands[i]->raw(), call.operands[i]->bytes());
    }
    for (int i = 0; i < call.output_count; ++i) {
      if (call.output(i) != nullptr) open_part(call.output(i)->raw(), call.output(i)->bytes());
    }
    open_part(call.scratch, step.scratch.bytes);
  };
  open(true);
  run_step(step);
  open(false);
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
    if (call.output(i) != nullptr && !call.fixed[i]) *call.output(i) = without_shape(node.outputs[i]->type);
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
    feeds[variable]->copy_from(stage_updates_ ? staged[i] : tensors_[v]);
  }
}

}  // namespace tenon
