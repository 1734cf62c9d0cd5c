#include "frontend/train/data_sets.hpp"

#include <set>

#include "frontend/tables/table_samples.hpp"
#include "frontend/train/run_files.hpp"
#include "tenon/support/files.hpp"

namespace tenon {
namespace {

bool reads_tables(const std::vector<ArraySource>& sources, const DataOptions& data) {
  const auto is_table = [](const ArraySource& source) { return tables::is_table(source.file); };
  const auto table = std::ranges::find_if(sources, is_table);
  if (data.arrays.empty() && table != sources.end()) {
    fail(table->file.string(),
         " is a table or a folder, so data.arrays must say how each array comes from its columns");
  }
  return !data.arrays.empty() && !sources.empty();
}

const ValueInfo* output_of(const Setting& term, const TrainingSession& session) {
  const auto found = std::ranges::find(session.model_outputs(), term["output"].text, &ValueInfo::name);
  return found != session.model_outputs().end() && found->type.rank() > 0 ? &*found : nullptr;
}

/// A target that its loss compares element by element takes the type of the output, so that one column serves
/// [batch] and [batch, 1] alike.
std::vector<ValueInfo> inputs_for_tables(const TrainingSession& session, const SessionFile& settings) {
  std::vector<ValueInfo> inputs = session.inputs();
  for (const Setting& term : loss_terms(settings)) {
    const ValueInfo* output = output_of(term, session);
    const auto target = std::ranges::find(inputs, term["target"].text, &ValueInfo::name);
    if (output == nullptr || target == inputs.end() || !compares_elements(lowercase(term["type"].text))) continue;
    if (target->type.dtype() != DType::undefined) continue;
    const DType dtype = output->type.dtype() == DType::float64 ? DType::float64 : DType::float32;
    target->type = Tensor::of_type(dtype, Dims::filled(output->type.rank(), Dim()));
  }
  return inputs;
}

void require_a_score_per_class(const TrainingSession& session, const SessionFile& settings,
                               const tables::Learned& learned) {
  for (const Setting& term : loss_terms(settings)) {
    const ValueInfo* output = output_of(term, session);
    const auto lesson = learned.find(term["target"].text);
    if (output == nullptr || lesson == learned.end() || output->type.rank() > 2) continue;
    const std::string type = lowercase(term["type"].text);
    const Dim width = output->type.rank() == 1 ? Dim(1) : output->type.dims()[1];
    if (!width.known() || !scores_classes(type)) continue;
    const int64_t classes = std::ssize(lesson->second.names);
    require(classes <= std::max<int64_t>(width.raw(), 2), "the data has ", classes, " classes in '", lesson->first,
            "', but the output '", output->name, "' is ", output->type, "; train.head gives a model a new last layer");
  }
}

/// `train` holds all that `share` leaves.
DataSets open_one(const char* key, const TrainingSession& session, const SessionFile& settings, const Tensors& arrays,
                  const std::vector<ArraySource>& sources, double share, const tables::Learned& known) {
  const DataOptions& data = settings.data;
  tables::Learned learned;
  Subset kept;
  std::vector<int64_t> held;
  std::vector<ValueInfo> inputs = session.inputs();
  if (arrays.empty() && reads_tables(sources, data)) {
    inputs = inputs_for_tables(session, settings);
    const auto source = std::make_shared<tables::TableSamples>(sources, data, inputs, known);
    tables::TableSamples::Split split = source->split(share, settings.options.seed);
    kept = {key, source, std::move(split.train)};
    held = std::move(split.validation);
    learned = std::move(split.learned);
    require_a_score_per_class(session, settings, learned);
  } else {
    kept = open_arrays(key, arrays, sources, inputs, data.batch_size == 0 && share == 0);
    if (share > 0) held = hold_back(kept.samples, share, settings.options.seed);
  }
  std::optional<Batches> validation;
  if (share > 0) validation.emplace(Subset{"data.validation", kept.source, std::move(held)}, inputs, settings);
  return {Batches(std::move(kept), inputs, settings), std::move(validation), std::move(learned)};
}

}  // namespace

std::vector<Setting> loss_terms(const SessionFile& settings) {
  const Setting& loss = settings.training.loss;
  std::vector<Setting> terms = loss.kind == Setting::Kind::list ? loss.items : std::vector{loss};
  std::erase_if(terms, [](const Setting& term) { return term.kind != Setting::Kind::map; });
  return terms;
}

bool scores_classes(const std::string& loss) {
  return std::set<std::string>{"cross_entropy", "nll", "focal", "bce_with_logits"}.contains(loss);
}

bool compares_elements(const std::string& loss) {
  return std::set<std::string>{"mse", "l1", "huber", "bce_with_logits"}.contains(loss);
}

DataSets open_data_sets(const TrainingSession& session, const SessionFile& settings, const Tensors& train,
                        const Tensors& validation, const tables::Learned& known) {
  const DataOptions& data = settings.data;
  const double share = validation.empty() ? data.validation_share : 0;
  DataSets sets = open_one("data.train", session, settings, train, data.train, share, known);
  if (!validation.empty() || !data.validation.empty()) {
    const tables::Learned learned =
        train.empty() || !validation.empty() ? sets.learned : lessons_for_new_rows(settings);
    sets.validation = open_one("data.validation", session, settings, validation, data.validation, 0, learned).train;
  }
  return sets;
}

Batches open_validation(const TrainingSession& session, const SessionFile& settings, const Tensors& arrays) {
  const DataOptions& data = settings.data;
  if (arrays.empty() && data.validation_share > 0) {
    return *open_data_sets(session, settings, {}, {}, saved_lessons(settings)).validation;
  }
  const tables::Learned known =
      arrays.empty() && !data.validation.empty() ? lessons_for_new_rows(settings) : tables::Learned();
  return open_one("data.validation", session, settings, arrays, data.validation, 0, known).train;
}

tables::Learned saved_lessons(const SessionFile& settings) {
  if (!settings.data.learned.empty()) return tables::parse_learned(settings.data.learned);
  const std::filesystem::path file = settings.output / run_file::learned;
  std::error_code absent;
  if (settings.data.arrays.empty() || settings.output.empty() || !std::filesystem::exists(file, absent)) return {};
  const MappedFile json(file);
  return within([&] { return file.string(); }, [&] { return tables::parse_learned(json.bytes); });
}

tables::Learned lessons_for_new_rows(const SessionFile& settings) {
  tables::Learned learned = saved_lessons(settings);
  std::vector<ValueInfo> lacking;
  for (const ArrayRecipe& recipe : settings.data.arrays) {
    if (!tables::learns(recipe) || learned.contains(recipe.name)) continue;
    if (recipe.names.empty()) {
      lacking.push_back({recipe.name});
    } else {
      learned[recipe.name].names = recipe.names;
    }
  }
  if (lacking.empty()) return learned;
  require(!settings.data.train.empty(), "the classes or the means of '", lacking[0].name,
          "' are unknown: ", (settings.output / run_file::learned).string(),
          " does not have them, and data.train is not given");
  tables::TableSamples training(settings.data.train, settings.data, lacking, {});
  learned.merge(training.split(settings.data.validation_share, settings.options.seed).learned);
  return learned;
}

}  // namespace tenon
