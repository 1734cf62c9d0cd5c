// Runs a model on the rows of a table, treated as the run in the output folder treated its own.
#pragma once

#include "frontend/tables/table_samples.hpp"
#include "tenon/session_file.hpp"

namespace tenon {

class Predictions {
 public:
  /// `fetch` names inner values, which are given beside the predictions.
  Predictions(const SessionFile& settings, const std::vector<ArraySource>& tables, std::vector<std::string> fetch);

  /// A row for each sample: where it is in the table, and the outputs in the terms of their targets. If no output has a
  /// target, they are all given as they are.
  std::string as_csv(char delimiter, bool marks_encoding) const;
  /// The outputs as they are, with the samples along axis 0.
  Tensors as_arrays() const;

 private:
  /// Shows `use` the outputs of each batch, and its samples. The outputs may have further rows, of padding.
  void run(const std::function<void(const Tensors& outputs, std::span<const int64_t> samples)>& use) const;

  const SessionFile& settings_;
  std::vector<std::string> fetch_;
  tables::Learned learned_;
  InferenceSession session_;
  std::vector<ValueInfo> inputs_;
  std::shared_ptr<tables::TableSamples> source_;
  std::vector<int64_t> samples_;
};

}  // namespace tenon
