#include "frontend/data/batches.hpp"

#include <cstring>
#include <utility>

#include "frontend/data/filled_inputs.hpp"
#include "tenon/support/text.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

/// Samples are sorted by length among this many batches. More would save little padding, and leave less to chance.
constexpr int64_t batches_per_bucket = 32;

/// Moves the samples from axis 0 to `axis`.
Tensor with_samples_along(const Tensor& array, int axis) {
  if (axis == 0) return array;
  const int64_t samples = array.shape()[0];
  Shape shape = array.shape().slice(1);
  const int64_t blocks = shape.product(0, axis);
  const int64_t block_bytes = shape.product(axis) * size_of(array.dtype());
  shape.insert(axis, samples);
  Tensor moved(array.dtype(), shape);
  for (int64_t i = 0; i < samples && block_bytes > 0; ++i) {
    for (int64_t block = 0; block < blocks; ++block) {
      std::memcpy(moved.raw() + (block * samples + i) * block_bytes, array.raw() + (i * blocks + block) * block_bytes,
                  block_bytes);
    }
  }
  return moved;
}

Tensor some_samples(const Tensor& array, int64_t first, int64_t count) {
  if (array.rank() == 0 || array.shape()[0] == count) return array;
  Shape shape = array.shape();
  const size_t sample_bytes = array.bytes() / std::exchange(shape[0], count);
  return array.view(array.dtype(), shape, first * sample_bytes);
}

}  // namespace

Tensor converted_for(const ValueInfo& input, const Tensor& array) {
  const DType dtype = input.type.dtype();
  if (dtype == DType::undefined || dtype == array.dtype() || !array.has_shape()) return array;
  return within([&] { return text("input '", input.name, "'"); }, [&] { return array.converted(dtype); });
}

Batches::Batches(Subset subset, std::vector<ValueInfo> inputs, const SessionFile& settings)
    : subset_(std::move(subset)),
      inputs_(std::move(inputs)),
      ranks_(source().ranks()),
      threads_(threads_for(settings.options.threads)),
      seed_(settings.options.seed),
      shuffles_(settings.data.shuffle && !is_whole()),
      carries_state_(!settings.options.state.entries().empty()),
      batch_size_(settings.data.batch_size > 0 ? settings.data.batch_size : samples()),
      count_(ceil_div(samples(), batch_size_)),
      order_(subset_.samples) {
  std::vector<std::string> names;
  for (const ValueInfo& input : inputs_) names.push_back(input.name);
  settings.data.batch_axis.allow_only(names);
  for (const Setting& entry : settings.data.batch_axis.entries()) {
    if (!entry) continue;
    const int64_t axis = entry.as_integer();
    const int rank = ranks_.contains(entry.key) ? ranks_.at(entry.key) : 2;
    batch_axes_[entry.key] = within([&] { return entry.where; }, [&] { return normalize_axis(axis, rank); });
  }
  if (is_whole()) held_arrays_ = for_inputs(subset_.source->gather({}));
  if (!settings.data.bucket) return;

  const ThreadScope scope(threads_);
  const std::vector<int64_t> lengths = source().lengths(order_);
  require(!lengths.empty(), "data.bucket needs an array of tokens or audio in data.arrays");
  lengths_.resize(std::ranges::max(order_) + 1);
  for (size_t i = 0; i < order_.size(); ++i) lengths_[order_[i]] = lengths[i];
  sort_into_buckets();
}

int Batches::batch_axis_of(const std::string& input) const {
  return batch_axes_.contains(input) ? batch_axes_.at(input) : 0;
}

std::span<const int64_t> Batches::samples_of(int64_t index) const {
  return std::span(order_).subspan(index * batch_size_, size(index));
}

void Batches::drop_last() {
  require(samples() >= batch_size_, key(), " has ", samples(), " samples, so drop_last leaves no batch of ",
          batch_size_);
  count_ = samples() / batch_size_;
}

/// The samples of a short last batch stay out, or drop_last would always lose the longest.
void Batches::sort_into_buckets() {
  const int64_t end = samples() / batch_size_ * batch_size_;
  for (int64_t first = 0; first < end; first += batches_per_bucket * batch_size_) {
    const std::span bucket = std::span(order_).subspan(first, std::min(batches_per_bucket * batch_size_, end - first));
    std::ranges::stable_sort(bucket, {}, [&](int64_t sample) { return lengths_[sample]; });
  }
}

void Batches::start_epoch(int64_t epoch) {
  std::seed_seq seeds{seed_, seed_ >> 32, static_cast<uint64_t>(epoch)};
  std::mt19937_64 random(seeds);
  if (shuffles_) {
    order_ = subset_.samples;
    shuffle_portably(order_, random);
  }
  if (shuffles_ && !lengths_.empty()) {
    sort_into_buckets();
    const std::vector<int64_t> sorted = order_;
    std::vector<int64_t> full = numbers_between(0, samples() / batch_size_);
    shuffle_portably(full, random);
    for (int64_t i = 0; i < std::ssize(full); ++i) {
      std::copy_n(sorted.begin() + full[i] * batch_size_, batch_size_, order_.begin() + i * batch_size_);
    }
  }
  augmentation_ = random();
  held_ = {};
  ahead_ = {};
}

Batch Batches::get(int64_t index) {
  if (is_whole()) return {1, [this](int64_t /*first*/, int64_t /*count*/) { return held_arrays_; }};
  return {size(index), [this, index](int64_t first, int64_t count) { return take({index, first, first + count}); }};
}

Tensors Batches::gather(std::span<const int64_t> samples) {
  const ThreadScope scope(threads_);
  return for_inputs(subset_.source->gather({samples, 0, std::ssize(samples)}));
}

Tensors Batches::take(Range range) {
  const ThreadScope scope(threads_);
  if (!source().is_slow()) {
    return for_inputs(subset_.source->gather({samples_of(range.index), range.first, range.end - range.first}));
  }
  if (!held_.covers(range)) {
    const bool was_foreseen = ahead_.covers(range);
    held_arrays_ = (was_foreseen ? std::move(ahead_arrays_) : prepare(range, std::launch::deferred)).get();
    held_ = was_foreseen ? std::exchange(ahead_, {}) : range;
  }
  if (taken_.index != range.index) taken_ = held_;
  taken_ = {range.index, std::min(taken_.first, range.first), std::max(taken_.end, range.end)};
  if (const int64_t next = range.index + 1; next < count_ && ahead_.index != next) {
    ahead_ = size(next) == size(range.index) ? Range{next, taken_.first, taken_.end} : Range{next, 0, size(next)};
    ahead_arrays_ = prepare(ahead_, std::launch::async);
  }

  Tensors arrays = held_arrays_;
  for (auto& [name, array] : arrays) array = some_samples(array, range.first - held_.first, range.end - range.first);
  return for_inputs(std::move(arrays));
}

/// The work has its own copy of all that a new epoch changes.
std::future<Tensors> Batches::prepare(Range range, std::launch when) const {
  const std::span<const int64_t> samples = samples_of(range.index);
  return std::async(when, [range, batch = std::vector(samples.begin(), samples.end()), source = subset_.source,
                           threads = threads_, augmentation = augmentation_] {
    const ThreadScope scope(threads);
    return source->gather({batch, range.first, range.end - range.first, augmentation});
  });
}

Tensors Batches::for_inputs(Tensors arrays) const {
  fill_inputs(arrays, inputs_, carries_state_);
  Tensors fed;
  for (const ValueInfo& input : inputs_) {
    fed[input.name] = converted_for(input, with_samples_along(arrays.at(input.name), batch_axis_of(input.name)));
  }
  return fed;
}

std::string Batches::fixed_size_other_than(int64_t size) const {
  for (const auto& [name, type, symbols] : inputs_) {
    const int axis = batch_axis_of(name);
    const bool is_cut = ranks_.contains(name) && ranks_.at(name) == type.rank() && type.rank() > axis;
    if (is_cut && differs(type.dims()[axis], size)) {
      return text("its input '", name, "' is ", type, ", with ", type.shape()[axis], " on the batch axis ", axis);
    }
  }
  return "";
}

}  // namespace tenon
