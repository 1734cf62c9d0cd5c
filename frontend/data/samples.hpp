// What batches are cut from: array files, or tables.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "tenon/data_options.hpp"
#include "tenon/tensor.hpp"

namespace tenon {

/// The share of a batch that one replica needs.
struct BatchPart {
  std::span<const int64_t> samples() const { return batch.subspan(first, count); }

  std::span<const int64_t> batch;  ///< all its samples, since padding is to the longest of them
  int64_t first = 0;
  int64_t count = 0;
  std::optional<uint64_t> augmentation;  ///< a seed for the epoch; only in training
};

class Samples {
 public:
  virtual ~Samples() = default;

  /// Of each array that it gives, with the samples along axis 0. A scalar goes to every batch.
  virtual std::map<std::string, int> ranks() const = 0;
  /// Unless it is_slow(), the arrays are valid only until the next call.
  virtual Tensors gather(const BatchPart& part) = 0;
  /// Gathering is worth a thread of its own, and several threads may gather at once.
  virtual bool is_slow() const { return false; }
  /// The one batch is the arrays as they are, and they may differ in length.
  virtual bool is_whole() const { return false; }
  /// Before padding; empty if no array is ragged.
  virtual std::vector<int64_t> lengths(std::span<const int64_t> /*samples*/) const { return {}; }

  /// What replicas must agree on, in words.
  virtual std::string describe() const = 0;
  /// By the name of an array or a file.
  virtual std::map<std::string, std::string> checksums() const = 0;
};

/// Some of a source's samples.
struct Subset {
  std::string key;  ///< names it in errors
  std::shared_ptr<Samples> source;
  std::vector<int64_t> samples;
};

/// All of `arrays`, or if there are none, of `sources`. Only `inputs` are read. They are read and converted a batch at
/// a time, so a mapped file may be larger than memory. Once such a file has changed, gathering fails.
Subset open_arrays(std::string key, const Tensors& arrays, const std::vector<ArraySource>& sources,
                   const std::vector<ValueInfo>& inputs, bool prefers_whole);

/// Takes a seeded `share` out of `samples`. Both keep their order.
std::vector<int64_t> hold_back(std::vector<int64_t>& samples, double share, uint64_t seed);
/// How many of `count` that is. Fails unless both sides get some.
int64_t held_back_count(int64_t count, double share);

std::vector<int64_t> numbers_between(int64_t first, int64_t end);

/// std::shuffle differs between libraries, and a checkpoint may be resumed on another machine.
void shuffle_portably(std::span<int64_t> items, std::mt19937_64& random);

/// A data set may take minutes to read, so that of more than 64 MiB covers only evenly spaced blocks.
std::string checksum_of(const Tensor& array);

}  // namespace tenon
