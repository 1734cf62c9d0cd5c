// From a table's cells to arrays: an encoder for each type in `data.arrays`.
#pragma once

#include <optional>

#include "frontend/data/samples.hpp"
#include "frontend/tables/learned.hpp"
#include "frontend/tables/table.hpp"

namespace tenon::tables {

struct EncoderSetup {
  ArrayRecipe recipe;
  std::vector<size_t> cells;     ///< where a Row has the recipe's columns, and then its prompt
  Tensor input;                  ///< the type that the model wants, as far as it is known
  std::optional<Lesson> lesson;  ///< if it is already learned
};

/// It sees each row in order, and then learns. After that, any number of threads may encode.
class Encoder {
 public:
  explicit Encoder(EncoderSetup setup) : recipe(std::move(setup.recipe)), cells_(std::move(setup.cells)) {}
  virtual ~Encoder() = default;

  /// Fails on what a quick look shows to be bad.
  virtual void see(const Row& row) = 0;
  /// Returns what later tables need to know, if anything.
  virtual std::optional<Lesson> learn(const Table& /*table*/, std::span<const int64_t> /*training_rows*/) { return {}; }

  /// Of each array that it makes.
  virtual std::map<std::string, int> ranks() const = 0;
  virtual void encode(const Table& table, const BatchPart& part, Tensors& arrays) const = 0;
  /// Encoding reads files, or parses text.
  virtual bool is_slow(const Table& /*table*/) const { return true; }
  /// Of a ragged array's sample.
  virtual std::optional<int64_t> length(const Table& /*table*/, int64_t /*sample*/) const { return {}; }

  const ArrayRecipe recipe;

 protected:
  const std::vector<size_t> cells_;
};

std::unique_ptr<Encoder> numbers_encoder(const EncoderSetup& setup);
std::unique_ptr<Encoder> classes_encoder(const EncoderSetup& setup);
std::unique_ptr<Encoder> tokens_encoder(const EncoderSetup& setup);
std::unique_ptr<Encoder> image_encoder(const EncoderSetup& setup);
std::unique_ptr<Encoder> audio_encoder(const EncoderSetup& setup);

}  // namespace tenon::tables
