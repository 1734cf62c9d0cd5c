#include "frontend/data/batches.hpp"

#include <zlib.h>

#include <cstring>
#include <numeric>
#include <random>

#include "frontend/data/watched_file.hpp"
#include "tenon/arrays.hpp"
#include "tenon/support/text.hpp"
#include "tenon/support/threads.hpp"

namespace tenon {
namespace {

/// Less is copied sooner than another thread begins.
constexpr int64_t least_parallel_bytes = 32 << 10;

using Copy = void (*)(const std::byte* from, std::byte* to, int64_t count);

template <class From, class To>
void copy_as(const std::byte* from, std::byte* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    reinterpret_cast<To*>(to)[i] = static_cast<To>(reinterpret_cast<const From*>(from)[i]);
  }
}

/// Images' bytes and NumPy's default floats are so often fed to float32 that they convert as they are gathered.
Copy converting_copy(DType from, DType to) {
  if (to != DType::float32) return nullptr;
  return from == DType::uint8 ? copy_as<uint8_t, float> : from == DType::float64 ? copy_as<double, float> : nullptr;
}

std::vector<int64_t> first_numbers(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

/// For an array that steps read as it is, when it is too late to notice a change to its file.
Tensor apart_from_file(const Tensor& array) {
  Tensor copy = array;
  if (is_watched(array.owner())) read_unchanged(array.owner(), [&] { copy = array.clone(); });
  return copy;
}

/// A data set may take minutes to read, so this takes no more than 64 MiB of it, and of a larger one 16.
std::string array_checksum(const Tensor& array) {
  constexpr size_t most_bytes = size_t{64} << 20;
  constexpr size_t block_bytes = size_t{64} << 10;
  constexpr size_t blocks = 256;
  uLong crc = 0;
  const auto add = [&](std::string_view bytes) {
    if (!bytes.empty()) crc = crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  };
  add(to_text(array));
  const std::string_view all = bytes_of(array);
  read_unchanged(array.owner(), [&] {
    if (all.size() <= most_bytes) return add(all);
    for (size_t i = 0; i < blocks; ++i) add(all.substr((all.size() - block_bytes) * i / (blocks - 1), block_bytes));
  });
  return to_text(crc);
}

}  // namespace

Tensor converted_for(const ValueInfo& input, const Tensor& array) {
  const DType dtype = input.type.dtype();
  if (dtype == DType::undefined || dtype == array.dtype() || !array.has_shape()) return array;
  return within([&] { return text("input '", input.name, "'"); }, [&] { return array.converted(dtype); });
}

Batches::Batches(std::string key, const Tensors& arrays, const std::vector<ArraySource>& sources,
                 const std::vector<ValueInfo>& inputs, const SessionFile& settings)
    : key_(std::move(key)), threads_(threads_for(settings.options.threads)), whole_(settings.data.batch_size == 0) {
  require(!arrays.empty() || !sources.empty() || inputs.empty(), key_, " is not given");
  std::vector<std::string> names;
  for (const auto& [name, array] : arrays) names.push_back(name);
  const Tensors found = arrays.empty() ? read_arrays(sources, inputs, &names) : arrays;
  if (arrays.empty() && sources.size() == 1) key_ += text(" (", sources[0].file.string(), ")");
  for (const ValueInfo& input : inputs) {
    const auto array = found.find(input.name);
    if (array == found.end()) fail(key_, " has no array '", input.name, "'; it has ", join(names));
    require(array->second.has_shape(), key_, ": '", input.name, "' is not an array");
    const bool is_gathered = !whole_ && array->second.rank() > 0;
    columns_.push_back({input, is_gathered ? array->second : apart_from_file(array->second)});
  }
  set_axes(settings.data.batch_axis);
  count_samples();
  batch_size_ = whole_ ? samples_ : settings.data.batch_size;
  if (!whole_) {
    count_ = ceil_div(samples_, batch_size_);
    order_ = first_numbers(samples_);
    return;
  }
  for (Column& column : columns_) {
    const Tensor array = column.axis == 0 ? column.array : take(column, first_numbers(column.array.shape()[0]));
    batch_[column.input.name] = converted_for(column.input, array);
  }
}

void Batches::set_axes(const Setting& batch_axis) {
  std::vector<std::string> names;
  for (const Column& column : columns_) names.push_back(column.input.name);
  batch_axis.allow_only(names);
  for (Column& column : columns_) {
    const Setting& setting = batch_axis[column.input.name];
    if (!setting) continue;
    const int64_t axis = setting.as_integer();
    column.axis = within([&] { return setting.where; }, [&] { return normalize_axis(axis, column.array.rank()); });
  }
}

void Batches::count_samples() {
  const Column* first = nullptr;
  for (const Column& column : columns_) {
    if (column.array.rank() == 0) continue;
    const int64_t length = column.array.shape()[0];
    if (first == nullptr) first = &column;
    require(whole_ || &column == first || length == samples_, key_, ": '", first->input.name, "' has ", samples_,
            " samples along axis 0, but '", column.input.name, "' has ", length);
    if (samples_ == 0) samples_ = length;
  }
  if (first == nullptr) samples_ = 1;
  require(samples_ > 0, key_, " has no samples; expected at least one");
}

std::string Batches::describe_sample() const {
  std::vector<std::string> parts;
  for (const Column& column : columns_) {
    parts.push_back(text("'", column.input.name, "' ", column.array.dtype(), column.array.shape().slice(1)));
  }
  return join(parts);
}

std::map<std::string, std::string> Batches::checksums() const {
  std::map<std::string, std::string> sums;
  for (const Column& column : columns_) sums[column.input.name] = array_checksum(column.array);
  return sums;
}

void Batches::drop_last() {
  require(samples_ >= batch_size_, key_, " has ", samples_, " samples, so drop_last leaves no batch of ", batch_size_);
  count_ = samples_ / batch_size_;
}

// std::shuffle differs between libraries, and a checkpoint may be resumed on another machine.
void Batches::shuffle(uint64_t seed, int64_t epoch) {
  std::seed_seq seeds{seed, seed >> 32, static_cast<uint64_t>(epoch)};
  std::mt19937_64 random(seeds);
  std::iota(order_.begin(), order_.end(), 0);
  for (size_t left = order_.size(); left > 1; --left) std::swap(order_[left - 1], order_[random() % left]);
}

Batch Batches::get(int64_t index) {
  const auto take_samples = [this, index](int64_t first, int64_t count) {
    return whole_ ? batch_ : gather(std::span(order_).subspan(index * batch_size_ + first, count));
  };
  return {whole_ ? 1 : size(index), take_samples};
}

const Tensors& Batches::gather(std::span<const int64_t> samples) {
  for (Column& column : columns_) batch_[column.input.name] = converted_for(column.input, take(column, samples));
  return batch_;
}

Tensor Batches::take(Column& column, std::span<const int64_t> samples) const {
  const Tensor& array = column.array;
  if (array.rank() == 0) return array;
  const int64_t count = std::ssize(samples);
  Shape shape = array.shape().slice(1);
  const int64_t blocks = shape.product(0, column.axis);
  const int64_t block_size = shape.product(column.axis);
  shape.insert(column.axis, count);
  const Copy convert = converting_copy(array.dtype(), column.input.type.dtype());
  if (column.buffer.shape() != shape) column.buffer = Tensor(convert ? DType::float32 : array.dtype(), shape);
  if (column.buffer.count() == 0) return column.buffer;

  const int64_t from_bytes = block_size * size_of(array.dtype());
  const int64_t to_bytes = block_size * size_of(column.buffer.dtype());
  const auto copy_samples = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t block = 0; block < blocks; ++block) {
        const std::byte* from = array.raw() + (samples[i] * blocks + block) * from_bytes;
        std::byte* to = column.buffer.raw() + (block * count + i) * to_bytes;
        if (convert) {
          convert(from, to, block_size);
        } else {
          std::memcpy(to, from, to_bytes);
        }
      }
    }
  };
  const ThreadScope scope(threads_);
  const int64_t grain = ceil_div(least_parallel_bytes, blocks * to_bytes);
  share_work(count, grain,
             [&](int64_t begin, int64_t end) { read_unchanged(array.owner(), [&] { copy_samples(begin, end); }); });
  return column.buffer;
}

std::string Batches::fixed_size_other_than(int64_t size) const {
  for (const Column& column : columns_) {
    const Tensor& type = column.input.type;
    if (type.rank() > column.axis && type.rank() == column.array.rank() && differs(type.dims()[column.axis], size)) {
      return text("its input '", column.input.name, "' is ", type, ", with ", type.shape()[column.axis],
                  " on the batch axis ", column.axis);
    }
  }
  return "";
}

}  // namespace tenon
