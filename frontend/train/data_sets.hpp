// Opens what `data` names, or the caller's arrays, as a session's batches.
#pragma once

#include <optional>

#include "frontend/data/batches.hpp"
#include "frontend/tables/learned.hpp"

namespace tenon {

struct DataSets {
  Batches train;
  std::optional<Batches> validation;
  tables::Learned learned;
};

/// Arrays take the place of files. What is `known` is not learned again.
DataSets open_data_sets(const TrainingSession& session, const SessionFile& settings, const Tensors& train,
                        const Tensors& validation, const tables::Learned& known = {});
/// Of the validation data alone. A table is treated as the run in the output folder treated its own.
Batches open_validation(const TrainingSession& session, const SessionFile& settings, const Tensors& arrays);

/// What the run in the output folder saved; nothing if there is none.
tables::Learned saved_lessons(const SessionFile& settings);
/// The same, and from the training table whatever that lacks.
tables::Learned lessons_for_new_rows(const SessionFile& settings);

/// The terms of `train.loss`.
std::vector<Setting> loss_terms(const SessionFile& settings);
/// Whether a type of loss takes its output for the scores of classes, or compares it with its target number by number.
bool scores_classes(const std::string& loss);
bool compares_elements(const std::string& loss);

}  // namespace tenon
