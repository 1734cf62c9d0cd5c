// A table as samples, by the recipes of `data.arrays`. A sample's number is that of its first row.
#pragma once

#include "frontend/tables/encoder.hpp"

namespace tenon::tables {

class TableSamples : public Samples {
 public:
  /// Reads the tables through once. Only the recipes that `inputs` need are used.
  TableSamples(const std::vector<ArraySource>& sources, const DataOptions& options,
               const std::vector<ValueInfo>& inputs, const Learned& known);

  struct Split {
    std::vector<int64_t> train;
    std::vector<int64_t> validation;
    Learned learned;
  };
  /// Holds `share` back, and learns from the rest what was not known. It comes once, before any gathering.
  Split split(double share, uint64_t seed);

  const Table& table() const { return table_; }
  /// How many rows a sample reaches over.
  int64_t span() const;

  std::map<std::string, int> ranks() const override;
  Tensors gather(const BatchPart& part) override;
  bool is_slow() const override;
  std::vector<int64_t> lengths(std::span<const int64_t> samples) const override;
  std::string describe() const override { return description_; }
  std::map<std::string, std::string> checksums() const override { return table_.checksums(); }

 private:
  std::vector<std::unique_ptr<Encoder>> make_encoders(const DataOptions& options, const std::vector<ValueInfo>& inputs,
                                                      const Learned& known);
  size_t cell_of(const std::string& column);

  bool is_series_;  ///< some recipe, used or not, has a window or an offset
  Strings columns_;
  std::map<std::string, size_t> cells_;  ///< by the column's key
  std::vector<std::unique_ptr<Encoder>> encoders_;
  Table table_;
  std::string description_;
};

/// Whether a recipe's array depends on the training rows.
inline bool learns(const ArrayRecipe& recipe) {
  return recipe.standardize || recipe.type == ArrayRecipe::Type::classes;
}

}  // namespace tenon::tables
