// Samples along axis 0 of arrays, each of which may come in shards.
#include <cstring>
#include <set>

#include "frontend/data/filled_inputs.hpp"
#include "frontend/data/samples.hpp"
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

/// For an array that steps read as it is, when it is too late to notice a change to its file.
Tensor apart_from_file(const Tensor& array) {
  Tensor copy = array;
  if (is_watched(array.owner())) read_unchanged(array.owner(), [&] { copy = array.clone(); });
  return copy;
}

class ShardedArray {
 public:
  void add(const Tensor& shard) {
    require(shard.has_shape(), "it is not an array");
    const auto describe = [](const Tensor& of) { return text(of.dtype(), of.shape().slice(1), of.rank() > 0 ? 1 : 0); };
    if (!shards.empty()) {
      require(describe(shard) == describe(shards[0]), "it is ", shard, " here, and ", shards[0], " in the first shard");
      if (shard.rank() == 0) {
        require(bytes_of(apart_from_file(shard)) == bytes_of(shards[0]), "this scalar differs between the shards");
        return;
      }
    }
    shards.push_back(shard.rank() == 0 ? apart_from_file(shard) : shard);
    if (shard.rank() > 0) starts.push_back(starts.back() + shard.shape()[0]);
  }

  Tensor gather(std::span<const int64_t> samples) {
    const Tensor& first = shards[0];
    if (first.rank() == 0) return first;
    Shape shape = first.shape();
    shape[0] = std::ssize(samples);
    const Copy convert = converting_copy(first.dtype(), wanted);
    if (buffer_.shape() != shape) buffer_ = Tensor(convert ? DType::float32 : first.dtype(), shape);
    if (buffer_.count() == 0) return buffer_;

    const int64_t elements = shape.product(1);
    const int64_t from_bytes = elements * size_of(first.dtype());
    const int64_t to_bytes = elements * size_of(buffer_.dtype());
    share_work(shape[0], ceil_div(least_parallel_bytes, to_bytes), [&](int64_t i, int64_t end) {
      while (i < end) {
        const auto shard = std::ranges::upper_bound(starts, samples[i]) - starts.begin() - 1;
        read_unchanged(shards[shard].owner(), [&] {
          for (; i < end && samples[i] >= starts[shard] && samples[i] < starts[shard + 1]; ++i) {
            const std::byte* from = shards[shard].raw() + (samples[i] - starts[shard]) * from_bytes;
            std::byte* to = buffer_.raw() + i * to_bytes;
            if (convert) {
              convert(from, to, elements);
            } else {
              std::memcpy(to, from, to_bytes);
            }
          }
        });
      }
    });
    return buffer_;
  }

  std::vector<Tensor> shards;
  std::vector<int64_t> starts = {0};  ///< of each shard's samples, and then their end
  DType wanted = DType::undefined;

 private:
  Tensor buffer_;
};

class ArraySamples : public Samples {
 public:
  std::map<std::string, int> ranks() const override {
    std::map<std::string, int> found;
    for (const auto& [name, array] : arrays) found[name] = array.shards[0].rank();
    return found;
  }

  Tensors gather(const BatchPart& part) override {
    Tensors batch;
    for (auto& [name, array] : arrays)
      batch[name] = whole ? apart_from_file(array.shards[0]) : array.gather(part.samples());
    return batch;
  }

  bool is_whole() const override { return whole; }

  std::string describe() const override {
    std::vector<std::string> parts;
    for (const auto& [name, array] : arrays) {
      parts.push_back(text("'", name, "' ", array.shards[0].dtype(), array.shards[0].shape().slice(1)));
    }
    return join(parts);
  }

  std::map<std::string, std::string> checksums() const override {
    std::map<std::string, std::string> sums;
    for (const auto& [name, array] : arrays) {
      std::vector<std::string> parts;
      for (const Tensor& shard : array.shards) parts.push_back(checksum_of(shard));
      sums[name] = join(parts);
    }
    return sums;
  }

  std::map<std::string, ShardedArray> arrays;
  bool whole = false;
};

/// All arrays must have as many samples, shard by shard, unless they are taken whole.
int64_t count_samples(const ArraySamples& source, const std::vector<ValueInfo>& inputs) {
  const ValueInfo* first = nullptr;
  int64_t count = 0;
  for (const ValueInfo& input : inputs) {
    const auto found = source.arrays.find(input.name);
    if (found == source.arrays.end() || found->second.shards[0].rank() == 0) continue;
    const std::vector<int64_t>& starts = found->second.starts;
    if (first == nullptr) first = &input;
    if (count == 0 && (source.whole || first == &input)) count = starts.back();
    if (source.whole) continue;
    require(starts.back() == count, "'", first->name, "' has ", count, " samples along axis 0, but '", input.name,
            "' has ", starts.back());
    const std::vector<int64_t>& others = source.arrays.at(first->name).starts;
    require(starts.size() == 2 || others.size() == 2 || starts == others, "the shards of '", first->name, "' and '",
            input.name, "' differ in their numbers of samples");
  }
  return first == nullptr ? 1 : count;
}

}  // namespace

Subset open_arrays(std::string key, const Tensors& arrays, const std::vector<ArraySource>& sources,
                   const std::vector<ValueInfo>& inputs, bool prefers_whole) {
  require(!arrays.empty() || !sources.empty() || inputs.empty(), key, " is not given");
  if (arrays.empty() && sources.size() == 1) key += text(" (", sources[0].file.string(), ")");
  const auto source = std::make_shared<ArraySamples>();
  const auto add = [&](const Tensors& found, const std::string& place) {
    for (const ValueInfo& input : inputs) {
      if (!found.contains(input.name)) continue;
      ShardedArray& array = source->arrays[input.name];
      array.wanted = input.type.dtype();
      within([&] { return text(place, ": '", input.name, "'"); }, [&] { array.add(found.at(input.name)); });
    }
  };
  std::vector<std::string> offered;
  for (const auto& [name, array] : arrays) offered.push_back(name);
  add(arrays, key);
  if (arrays.empty()) {
    for (const ArraySource& file : sources) add(read_arrays({file}, inputs, &offered), file.file.string());
  }
  for (const ValueInfo& input : inputs) {
    if (source->arrays.contains(input.name) || can_fill(input.name, source->ranks())) continue;
    fail(key, " has no array '", input.name, "'; it has ", join(std::set(offered.begin(), offered.end())));
  }

  const auto is_one_piece = [](const auto& entry) { return entry.second.shards.size() == 1; };
  source->whole = prefers_whole && std::ranges::all_of(source->arrays, is_one_piece);
  const int64_t count = within([&] { return key; }, [&] { return count_samples(*source, inputs); });
  require(count > 0, key, " has no samples; expected at least one");
  return {std::move(key), source, numbers_between(0, count)};
}

}  // namespace tenon
