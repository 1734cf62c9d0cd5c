#include "frontend/train/predictions.hpp"

#include <cmath>
#include <utility>

#include "frontend/tables/csv_text.hpp"
#include "frontend/train/data_sets.hpp"
#include "tenon/tuning.hpp"

namespace tenon {
namespace {

/// Without `data.batch_size`.
constexpr int64_t default_rows_at_once = 32;
/// As many as a spreadsheet has.
constexpr int64_t max_output_columns = 16384;

/// Writes one output's cells, in the terms of its target if it has one.
class OutputColumns {
 public:
  /// `loss` is the type of the loss that compares the two, if any does.
  OutputColumns(std::string output, const ArrayRecipe* target, std::string loss, const tables::Learned& learned)
      : output_(std::move(output)), target_(target), loss_(std::move(loss)) {
    if (target != nullptr && learned.contains(target->name)) lesson_ = &learned.at(target->name);
  }

  const std::string& output() const { return output_; }

  /// The first batch shows how wide the output is.
  void add_header(const Tensor& values, tables::CsvText& csv) {
    width_ = values.shape().product(1);
    if (target_ != nullptr && is_classes()) return add_class_header(csv);
    require(width_ <= max_output_columns, "the output '", output_, "' has ", width_,
            " numbers for a row, and a CSV file takes ", max_output_columns, "; write an .npz file");
    if (target_ == nullptr) {
      for (int64_t i = 0; i < width_; ++i) csv.add_text(width_ == 1 ? output_ : text(output_, "_", i));
      return;
    }
    const int64_t rows = std::max<int64_t>(target_->window, 1);
    require(width_ == rows * std::ssize(target_->columns), "the output '", output_, "' has ", width_,
            " numbers for a row, and its target '", target_->name, "' has ", rows * std::ssize(target_->columns));
    for (int64_t row = 1; row <= rows; ++row) {
      for (const std::string& column : target_->columns) csv.add_text(rows == 1 ? column : text(column, "_", row));
    }
  }

  void add_cells(const Tensor& values, int64_t row, tables::CsvText& csv) const {
    require(values.shape().product(1) == width_, "the size of the output '", output_,
            "' differs between rows, so it fits no table");
    if (values.dtype() == DType::string) {
      const auto strings = values.strings();
      for (int64_t i = 0; i < width_; ++i) csv.add_text(strings[row * width_ + i]);
      return;
    }
    std::vector<double> numbers(width_);
    load_as(values.dtype(), values.raw() + row * width_ * size_of(values.dtype()), width_, numbers.data());
    if (target_ != nullptr && is_classes()) return add_class(numbers, csv);
    const bool is_narrow = floats.contains(values.dtype()) && values.dtype() != DType::float64;
    for (size_t i = 0; i < numbers.size(); ++i) {
      double number = loss_ == "bce_with_logits" ? sigmoid(numbers[i]) : numbers[i];
      const size_t columns = lesson_ != nullptr ? lesson_->mean.size() : 0;
      if (columns > 0) number = number * lesson_->deviation[i % columns] + lesson_->mean[i % columns];
      csv.add_number(number, is_narrow ? float32_digits : float64_digits);
    }
  }

 private:
  static constexpr int float32_digits = 9;
  static constexpr int float64_digits = 17;
  static constexpr int probability_digits = 6;

  static double sigmoid(double score) { return 1 / (1 + std::exp(-score)); }
  bool is_classes() const { return target_->type == ArrayRecipe::Type::classes; }

  void add_class_header(tables::CsvText& csv) const {
    const int64_t classes = std::ssize(lesson_->names);
    require(width_ >= classes || (width_ == 1 && classes == 2), "the output '", output_, "' has ", width_,
            " scores for a row, and '", target_->name, "' has ", classes, " classes; is this the trained model?");
    csv.add_text(target_->columns[0]);
    if (!loss_.empty()) csv.add_text(target_->columns[0] + "_probability");
  }

  /// A lone score is that of the second class against 0. Scores past the classes are never chosen.
  void add_class(std::vector<double>& scores, tables::CsvText& csv) const {
    if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); }))
      fail("the output '", output_, "' is NaN");
    if (scores.size() == 1 && lesson_->names.size() == 2) scores.insert(scores.begin(), 0);
    const auto best = std::max_element(scores.begin(), scores.begin() + std::ssize(lesson_->names));
    csv.add_text(lesson_->names[best - scores.begin()]);
    if (loss_.empty()) return;
    // The softmax, which also turns log-probabilities back.
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - *best);
    csv.add_number(1 / sum, probability_digits);
  }

  std::string output_;
  const ArrayRecipe* target_;
  std::string loss_;
  const tables::Lesson* lesson_ = nullptr;
  int64_t width_ = 0;
};

bool has_name(const std::vector<ValueInfo>& values, const std::string& name) {
  return std::ranges::find(values, name, &ValueInfo::name) != values.end();
}

/// The outputs that a loss compares with classes or numbers.
std::vector<OutputColumns> columns_by_loss(const SessionFile& settings, const std::vector<ValueInfo>& outputs,
                                           const tables::Learned& learned) {
  std::vector<OutputColumns> found;
  for (const Setting& term : loss_terms(settings)) {
    const std::string& output = term["output"].text;
    const std::string type = lowercase(term["type"].text);
    const auto target = std::ranges::find(settings.data.arrays, term["target"].text, &ArrayRecipe::name);
    if (target == settings.data.arrays.end() || !has_name(outputs, output)) continue;
    const bool fits = (target->type == ArrayRecipe::Type::classes && scores_classes(type)) ||
                      (target->type == ArrayRecipe::Type::numbers && compares_elements(type));
    if (fits && std::ranges::count(found, output, &OutputColumns::output) == 0)
      found.emplace_back(output, &*target, type, learned);
  }
  return found;
}

/// Without such a loss: the outputs with a score for each class of the one array of classes that is no input.
std::vector<OutputColumns> columns_by_size(const SessionFile& settings, const InferenceSession& session,
                                           const tables::Learned& learned) {
  std::vector<const ArrayRecipe*> targets;
  for (const ArrayRecipe& recipe : settings.data.arrays) {
    if (recipe.type == ArrayRecipe::Type::classes && !has_name(session.inputs(), recipe.name))
      targets.push_back(&recipe);
  }
  std::vector<OutputColumns> found;
  for (const auto& [name, type, symbols] : session.outputs()) {
    if (targets.size() != 1 || type.rank() != 2 || !type.dims()[1].known()) continue;
    if (type.dims()[1].raw() == std::ssize(learned.at(targets[0]->name).names))
      found.emplace_back(name, targets[0], "", learned);
  }
  if (found.size() > 1) found.clear();
  return found;
}

/// The size at which the model's inputs fix a batch, or 0.
int64_t fixed_batch_size(const std::vector<ValueInfo>& inputs, const SessionFile& settings) {
  for (const auto& [name, type, symbols] : inputs) {
    const bool is_made = std::ranges::count(settings.data.arrays, name, &ArrayRecipe::name) > 0;
    if (is_made && !settings.data.batch_axis[name] && type.rank() > 0 && type.dims()[0].known())
      return type.dims()[0].raw();
  }
  return 0;
}

}  // namespace

Predictions::Predictions(const SessionFile& settings, const std::vector<ArraySource>& tables,
                         std::vector<std::string> fetch)
    : settings_(settings),
      fetch_(std::move(fetch)),
      learned_(lessons_for_new_rows(settings)),
      session_(load_adapted_model(settings), settings.options, fetch_),
      inputs_(settings.options.state.entries().empty() ? session_.inputs() : session_.with_state().inputs()),
      source_(std::make_shared<tables::TableSamples>(tables, settings.data, inputs_, learned_)),
      samples_(source_->split(0, 0).train) {}

void Predictions::run(const std::function<void(const Tensors&, std::span<const int64_t>)>& use) const {
  SessionFile settings = settings_;
  DataOptions& data = settings.data;
  const int64_t fixed = fixed_batch_size(inputs_, settings);
  data.batch_size = fixed > 0 ? fixed : data.batch_size > 0 ? data.batch_size : default_rows_at_once;
  data.bucket = false;
  std::erase_if(data.batch_axis.items, [&](const Setting& axis) { return !has_name(inputs_, axis.key); });
  std::optional<StatefulSession> series;
  if (!settings.options.state.entries().empty()) series = session_.with_state();

  // A model that may take only full batches gets the last sample again.
  std::vector<int64_t> padded = samples_;
  const int64_t count = std::ssize(samples_);
  if (fixed > 0 || data.drop_last || series)
    padded.resize(ceil_div(count, data.batch_size) * data.batch_size, samples_.back());
  Batches batches({"the table", source_, std::move(padded)}, inputs_, settings);
  for (int64_t i = 0; i < batches.count(); ++i) {
    const Tensors inputs = batches.get(i).take(0, batches.size(i));
    Tensors outputs = series ? series->run(inputs) : session_.run(inputs);
    // Such as a loss, or a decoder's cache.
    std::erase_if(outputs, [&](const auto& entry) {
      const bool is_per_sample = entry.second.has_shape() && entry.second.rank() > 0;
      return !is_per_sample || (entry.first.starts_with("present.") && std::ranges::count(fetch_, entry.first) == 0);
    });
    require(!outputs.empty(), "the model has no output with a value for each sample");
    for (const auto& [name, values] : outputs) {
      require(values.shape()[0] == batches.size(i), "the output '", name, "' is ", values, "; expected the batch's ",
              batches.size(i), " samples along axis 0");
    }
    use(outputs, batches.samples_of(i).first(std::min(batches.size(i), count - i * data.batch_size)));
  }
}

std::string Predictions::as_csv(char delimiter, bool marks_encoding) const {
  std::vector<OutputColumns> columns = columns_by_loss(settings_, session_.outputs(), learned_);
  if (columns.empty()) columns = columns_by_size(settings_, session_, learned_);
  const bool has_targets = !columns.empty();
  const tables::Table& table = source_->table();
  tables::CsvText csv(delimiter, settings_.data.decimal);

  const auto add_header = [&](const Tensors& outputs) {
    for (const ValueInfo& output : session_.outputs()) {
      const bool is_wanted = !has_targets || std::ranges::count(fetch_, output.name) > 0;
      if (is_wanted && outputs.contains(output.name)) columns.emplace_back(output.name, nullptr, "", learned_);
    }
    csv.add_text(table.first_shard().is_folder() ? "file" : "line");
    for (OutputColumns& each : columns) {
      require(outputs.contains(each.output()), "the output '", each.output(), "' has no value for each sample");
      each.add_header(outputs.at(each.output()), csv);
    }
    csv.end_row();
  };
  bool has_header = false;
  run([&](const Tensors& outputs, std::span<const int64_t> samples) {
    if (!std::exchange(has_header, true)) add_header(outputs);
    for (int64_t row = 0; row < std::ssize(samples); ++row) {
      csv.add_text(table.label(samples[row] + source_->span() - 1));
      for (const OutputColumns& each : columns) each.add_cells(outputs.at(each.output()), row, csv);
      csv.end_row();
    }
  });
  return std::move(csv).finish(marks_encoding);
}

Tensors Predictions::as_arrays() const {
  Tensors arrays;
  int64_t done = 0;
  run([&](const Tensors& outputs, std::span<const int64_t> samples) {
    for (const auto& [name, values] : outputs) {
      require(values.dtype() != DType::string, "the output '", name, "' is text; write a .csv file");
      Shape shape = values.shape();
      shape[0] = std::ssize(samples_);
      if (done == 0) arrays[name] = Tensor(values.dtype(), shape);
      require(arrays.at(name).shape() == shape, "the size of the output '", name,
              "' differs between rows, so it fits no array");
      const size_t row_bytes = values.bytes() / values.shape()[0];
      std::copy_n(values.raw(), samples.size() * row_bytes, arrays.at(name).raw() + done * row_bytes);
    }
    done += std::ssize(samples);
  });
  return arrays;
}

}  // namespace tenon
