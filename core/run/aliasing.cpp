#include "core/run/aliasing.hpp"

#include <algorithm>

#include "core/run/plan.hpp"

namespace tenon {
namespace {

/// For each extent, the last step that reads it or a view of it.
std::vector<size_t> find_last_reads(size_t count, const std::vector<Access>& steps, const std::vector<int>& lasting) {
  std::vector<size_t> last(count);
  for (const int extent : lasting) last[extent] = steps.size();
  const auto extend = [&](int extent, size_t until) {
    if (extent >= 0) last[extent] = std::max(last[extent], until);
  };
  for (size_t i = steps.size(); i-- > 0;) {
    for (const int extent : steps[i].inputs) extend(extent, i);
    for (const Alias& view : steps[i].views) {
      if (steps[i].outputs[view.output] >= 0) extend(steps[i].inputs[view.input], last[steps[i].outputs[view.output]]);
    }
  }
  return last;
}

/// Whether the output leaves `other` alone, because they meet only where an input already lies inside the output.
bool spares(const std::vector<Extent>& extents, const Access& step, int output, const Extent& other) {
  const Extent& written = extents[step.outputs[output]];
  const uintptr_t begin = std::max(written.begin, other.begin);
  const uintptr_t end = std::min(written.end, other.end);
  if (written.allocation != other.allocation || begin >= end) return true;
  return std::ranges::any_of(step.embeddings, [&](const Alias& alias) {
    if (alias.output != output || step.inputs[alias.input] < 0) return false;
    const Extent& part = extents[step.inputs[alias.input]];
    return part.begin == written.begin + alias.offset && part.begin <= begin && end <= part.end;
  });
}

/// Whether the kernel allows it for each operand through which it reads `other`.
bool runs_in_place(const std::vector<Extent>& extents, const Access& step, int output, int other) {
  for (int i = 0; i < std::ssize(step.inputs); ++i) {
    if (step.inputs[i] != other) continue;
    const auto allows = [&](const Alias& alias) { return alias.output == output && alias.input == i; };
    if (extents[other] != extents[step.outputs[output]] || std::ranges::none_of(step.overwrites, allows)) return false;
  }
  return true;
}

}  // namespace

Extent Extent::of(const void* data, size_t offset, bool on_device, size_t bytes) {
  const uintptr_t begin = on_device ? offset : reinterpret_cast<uintptr_t>(data);
  return {on_device ? data : nullptr, begin, begin + bytes};
}

void prove_aliasing(const std::vector<Extent>& extents, const std::vector<Access>& steps, const std::vector<int>& feeds,
                    const std::vector<int>& lasting) {
  const std::vector<size_t> last_read = find_last_reads(extents.size(), steps, lasting);
  std::vector<int> live = feeds;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Access& step = steps[i];
    std::erase_if(live, [&](int extent) { return last_read[extent] < i; });
    const size_t earlier = live.size();
    for (int output = 0; output < std::ssize(step.outputs); ++output) {
      const bool is_view = std::ranges::find(step.views, output, &Alias::output) != step.views.end();
      if (is_view || step.outputs[output] < 0) continue;
      for (size_t k = 0; k < live.size(); ++k) {
        const bool is_last_read = k < earlier && last_read[live[k]] == i;
        const bool is_sound = spares(extents, step, output, extents[live[k]]) ||
                              (is_last_read && runs_in_place(extents, step, output, live[k]));
        require(is_sound, "the plan is unsound: output ", output, " of ", step.label,
                " overwrites what is still needed");
      }
      live.push_back(step.outputs[output]);
    }
    for (const Alias& view : step.views) {
      if (step.outputs[view.output] >= 0) live.push_back(step.outputs[view.output]);
    }
  }
}

void Plan::check_aliasing() const {
  std::vector<Extent> extents(tensors_.size());
  for (size_t v = 0; v < tensors_.size(); ++v) {
    const Tensor& tensor = tensors_[v];
    if (storage_[v] != Storage::placed || tensor.raw() == nullptr) continue;
    extents[v] = Extent::of(tensor.raw(), tensor.abi()->offset, tensor.device() != nullptr, tensor.bytes());
  }
  std::vector<Access> accesses;
  for (const Step* step : needed_) {
    const Call& call = step->call;
    Access& access = accesses.emplace_back(Access{step->instruction.node->origin->label});
    for (size_t i = 0; i < call.operands.size(); ++i) {
      access.inputs.push_back(step->instruction.node->reads(i) ? step->instruction.inputs[i] : -1);
    }
    for (int i = 0; i < call.output_count; ++i) {
      access.outputs.push_back(call.output(i) != nullptr ? step->instruction.outputs[i] : -1);
    }
    if (!step->plain) continue;
    access.views = call.views;
    access.overwrites = call.overwrites;
    access.embeddings = call.embeddings;
    access.outputs.push_back(static_cast<int>(extents.size()));
    extents.push_back(
        Extent::of(call.scratch, call.scratch_offset, call.runtime->device != nullptr, step->scratch.bytes));
  }

  std::vector<int> feeds;
  std::vector<int> lasting = program_.outputs;
  std::vector<bool> is_updated(program_.feed_count);
  for (const auto& [variable, v] : program_.updates) {
    is_updated[variable] = true;
    lasting.push_back(v);
  }
  for (int v = 0; v < std::ssize(is_updated); ++v) {
    feeds.push_back(v);
    if (!is_updated[v] && !program_.values[v]->is_donated) lasting.push_back(v);
  }
  prove_aliasing(extents, accesses, feeds, lasting);
}

}  // namespace tenon
