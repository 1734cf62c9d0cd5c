// Samples cut into batches.
#pragma once

#include <future>
#include <span>
#include <string>
#include <vector>

#include "frontend/data/samples.hpp"
#include "tenon/session_file.hpp"

namespace tenon {

/// An array from a file in the input's element type, which it must fit; the error names the input.
Tensor converted_for(const ValueInfo& input, const Tensor& array);

/// Batches in the form that `inputs` take. Where samples are slow to gather, another thread prepares the next batch
/// while one is in use.
class Batches {
 public:
  Batches(Subset subset, std::vector<ValueInfo> inputs, const SessionFile& settings);

  const std::string& key() const { return subset_.key; }
  const Samples& source() const { return *subset_.source; }
  int64_t samples() const { return std::ssize(subset_.samples); }
  int64_t count() const { return count_; }
  /// The samples in a batch.
  int64_t size(int64_t index) const { return std::min(batch_size_, samples() - index * batch_size_); }
  std::span<const int64_t> samples_of(int64_t index) const;
  bool is_whole() const { return source().is_whole(); }

  /// Leaves out a last batch that is short.
  void drop_last();
  /// Shuffles and augments from here on, as the settings say. Both depend on nothing but the seed and the epoch.
  void start_epoch(int64_t epoch);

  /// The arrays of each are valid until more are taken or gathered. A whole batch counts as one sample.
  Batch get(int64_t index);
  Tensors gather(std::span<const int64_t> samples);

  /// The first input whose size along its batch axis is fixed at anything but `size`, in words; or empty.
  std::string fixed_size_other_than(int64_t size) const;

 private:
  /// Some of a batch's samples.
  struct Range {
    bool covers(const Range& other) const { return index == other.index && first <= other.first && other.end <= end; }

    int64_t index = -1;
    int64_t first = 0;
    int64_t end = 0;
  };

  int batch_axis_of(const std::string& input) const;
  void sort_into_buckets();
  Tensors take(Range range);
  std::future<Tensors> prepare(Range range, std::launch when) const;
  Tensors for_inputs(Tensors arrays) const;

  Subset subset_;
  std::vector<ValueInfo> inputs_;
  std::map<std::string, int> ranks_;
  std::map<std::string, int> batch_axes_;
  int threads_;
  uint64_t seed_;
  bool shuffles_;
  bool carries_state_;
  int64_t batch_size_;
  int64_t count_;
  std::vector<int64_t> lengths_;  ///< by sample; only for buckets
  std::vector<int64_t> order_;
  std::optional<uint64_t> augmentation_;

  Range held_;
  Tensors held_arrays_;
  Range taken_;  ///< all that was asked for of one batch, which predicts this replica's share of the next
  Range ahead_;
  std::future<Tensors> ahead_arrays_;
};

}  // namespace tenon
