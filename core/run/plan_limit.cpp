// A plan under a memory limit: whether it fits, and fetching each phase's operands while the one before runs.
#include <set>

#include "core/run/plan.hpp"

namespace tenon {
namespace {

/// Rounded up, in the spelling of a session file.
std::string as_limit(size_t bytes) {
  const int shift = bytes >= size_t{16} << 20 ? 20 : 10;
  return text(((bytes - 1) >> shift) + 1, shift == 20 ? "MiB" : "KiB");
}

}  // namespace

/// Its scratch, and the computed values that it reads and makes. Even a parked one is in memory while it is worked on.
size_t Plan::bytes_held_by(const Step& step, bool on_device) const {
  std::set<int> held;
  for (const std::vector<int>* values : {&step.instruction.reads, &step.instruction.outputs}) {
    for (const int v : *values) {
      if (v >= 0 && value_blocks_[v] >= 0) held.insert(value_blocks_[v]);
    }
  }
  size_t bytes = (step.call.runtime->device != nullptr) == on_device ? step.scratch.bytes : 0;
  for (const int index : held) {
    const Block& block = blocks_[index];
    if (block.home != Block::Home::feed && block.on_device == on_device) bytes += block.space.bytes;
  }
  return bytes;
}

void Plan::keep_to(const MemoryLimit& limit) {
  ArenaLayout& layout = limit.is_on_cpu ? host_layout_ : device_layout_;
  if (layout.bytes() > limit.bytes) {
    layout = {};  // forgets the room that it left for growth
    lay_out_arenas();
  }
  const Step* largest = nullptr;
  size_t most = 0;
  for (const Step* step : steps_) {
    const size_t bytes = bytes_held_by(*step, !limit.is_on_cpu);
    if (bytes <= most) continue;
    largest = step;
    most = bytes;
  }
  const size_t least = std::max(most, layout.bytes());
  if (least <= limit.bytes || largest == nullptr) return;
  throw OverLimit(text("memory_limit is ", as_limit(limit.bytes), ", but ", describe(*largest->instruction.node),
                       " alone needs ", as_limit(most), " at these sizes; the least limit that would do is ",
                       as_limit(least)));
}

void Plan::prefetch_next_phase(size_t index) const {
  const auto phase_of = [&](size_t i) { return steps_[i]->instruction.node->phase; };
  if (index > 0 && phase_of(index) == phase_of(index - 1)) return;
  size_t first = index;
  while (first < steps_.size() && phase_of(first) == phase_of(index)) ++first;
  // What is larger than this is a table of which few rows are read, or would push the running phase out.
  const size_t most_bytes = program_.limit()->bytes / 2;
  for (size_t i = first; i < steps_.size() && phase_of(i) == phase_of(first); ++i) {
    for (const int v : steps_[i]->instruction.reads) {
      const ir::Value& value = *program_.values[v];
      const Tensor& tensor = tensors_[v];
      if ((value.producer != nullptr && !value.is_parked) || is_dynamic(v) || tensor.device() != nullptr) continue;
      if (tensor.bytes() >= least_outside_bytes && tensor.bytes() <= most_bytes)
        prefetch_pages(tensor.raw(), tensor.bytes());
    }
  }
}

}  // namespace tenon
