// Samples cut into batches.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tenon/session_file.hpp"

namespace tenon {

/// An array from a file in the input's element type, which it must fit; the error names the input.
Tensor converted_for(const ValueInfo& input, const Tensor& array);

/// Arrays with samples along axis 0; a scalar goes to every batch as it is. They are read and converted a batch at a
/// time, so a mapped file may be larger than memory. Once such a file has changed, taking a batch fails.
class Batches {
 public:
  /// Of `arrays`, or if there are none, of `sources`. `key` names them in errors.
  Batches(std::string key, const Tensors& arrays, const std::vector<ArraySource>& sources,
          const std::vector<ValueInfo>& inputs, const SessionFile& settings);

  const std::string& key() const { return key_; }
  int64_t samples() const { return samples_; }
  int64_t count() const { return count_; }
  /// The samples in a batch.
  int64_t size(int64_t index) const { return std::min(batch_size_, samples_ - index * batch_size_); }
  /// Each array's type and the shape of its samples, in words.
  std::string describe_sample() const;
  /// Of each array, by its name. That of a very large array covers only evenly spaced blocks.
  std::map<std::string, std::string> checksums() const;
  /// The one batch is the arrays as they are, and they may differ in length.
  bool is_whole() const { return whole_; }

  /// Leaves out a last batch that is short.
  void drop_last();
  /// The order depends on nothing but the arguments.
  void shuffle(uint64_t seed, int64_t epoch);

  /// The arrays of each are valid until more are taken or gathered. A whole batch counts as one sample.
  Batch get(int64_t index);
  const Tensors& gather(std::span<const int64_t> samples);

  /// The first input whose size along its batch axis is fixed at anything but `size`, in words; or empty.
  std::string fixed_size_other_than(int64_t size) const;

 private:
  struct Column {
    ValueInfo input;
    Tensor array;
    int axis = 0;  ///< of the samples in a batch
    Tensor buffer;
  };

  void set_axes(const Setting& batch_axis);
  void count_samples();
  Tensor take(Column& column, std::span<const int64_t> samples) const;

  std::string key_;
  std::vector<Column> columns_;
  int threads_;
  bool whole_ = false;
  int64_t samples_ = 0;
  int64_t batch_size_ = 0;
  int64_t count_ = 1;
  std::vector<int64_t> order_;
  Tensors batch_;
};

}  // namespace tenon
