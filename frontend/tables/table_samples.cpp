#include "frontend/tables/table_samples.hpp"

#include <algorithm>

#include "frontend/data/filled_inputs.hpp"
#include "frontend/tables/cells.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::tables {
namespace {

int64_t rows_reached(const ArrayRecipe& recipe) { return recipe.offset + std::max<int64_t>(recipe.window, 1); }

std::unique_ptr<Encoder> encoder_for(const EncoderSetup& setup) {
  switch (setup.recipe.type) {
    case ArrayRecipe::Type::numbers: return numbers_encoder(setup);
    case ArrayRecipe::Type::classes: return classes_encoder(setup);
    case ArrayRecipe::Type::tokens: return tokens_encoder(setup);
    case ArrayRecipe::Type::image: return image_encoder(setup);
    default: return audio_encoder(setup);
  }
}

}  // namespace

TableSamples::TableSamples(const std::vector<ArraySource>& sources, const DataOptions& options,
                           const std::vector<ValueInfo>& inputs, const Learned& known)
    : is_series_(std::ranges::any_of(options.arrays, [](const ArrayRecipe& of) { return of.window + of.offset > 0; })),
      encoders_(make_encoders(options, inputs, known)),
      table_(sources, columns_, options, [&](const Row& row) {
        for (const auto& encoder : encoders_) encoder->see(row);
      }) {}

size_t TableSamples::cell_of(const std::string& column) {
  const auto [entry, is_new] = cells_.emplace(column_key(column), columns_.size());
  if (is_new) columns_.push_back(column);
  return entry->second;
}

std::vector<std::unique_ptr<Encoder>> TableSamples::make_encoders(const DataOptions& options,
                                                                  const std::vector<ValueInfo>& inputs,
                                                                  const Learned& known) {
  const auto input_named = [&](const std::string& name) { return std::ranges::find(inputs, name, &ValueInfo::name); };
  const auto is_wanted = [&](const std::string& name) { return input_named(name) != inputs.end(); };
  std::vector<std::unique_ptr<Encoder>> encoders;
  std::map<std::string, int> made;
  Strings offered;
  for (const ArrayRecipe& recipe : options.arrays) {
    const Strings names = {recipe.name, recipe.mask, recipe.lengths};
    std::ranges::copy_if(names, std::back_inserter(offered), [](const std::string& name) { return !name.empty(); });
    if (std::ranges::none_of(names, is_wanted)) continue;
    EncoderSetup setup{recipe};
    for (const std::string& column : recipe.columns) setup.cells.push_back(cell_of(column));
    if (!recipe.prompt_column.empty()) setup.cells.push_back(cell_of(recipe.prompt_column));
    if (is_wanted(recipe.name)) setup.input = input_named(recipe.name)->type;
    if (known.contains(recipe.name)) setup.lesson = known.at(recipe.name);
    made.merge(encoders.emplace_back(encoder_for(setup))->ranks());
  }
  for (const ValueInfo& input : inputs) {
    if (made.contains(input.name) || can_fill(input.name, made)) continue;
    fail("data.arrays has no array '", input.name, "'; it has ", join(offered),
         input.name.ends_with("mask") ? text(". Tokens and audio make one with `mask: ", input.name, "`") : "");
  }
  require(!encoders.empty(), "the model needs none of data.arrays");
  return encoders;
}

int64_t TableSamples::span() const {
  int64_t rows = 1;
  for (const auto& encoder : encoders_) rows = std::max(rows, rows_reached(encoder->recipe));
  return rows;
}

TableSamples::Split TableSamples::split(double share, uint64_t seed) {
  const int64_t all = table_.rows();
  const int64_t end = is_series_ && share > 0 ? all - held_back_count(all, share) : all;
  Split split{numbers_between(0, end)};
  if (!is_series_ && share > 0) split.validation = hold_back(split.train, share, seed);
  for (const auto& encoder : encoders_) {
    if (auto lesson = encoder->learn(table_, split.train)) split.learned[encoder->recipe.name] = std::move(*lesson);
  }
  description_ = to_json(split.learned);
  if (!is_series_) return split;

  const auto samples_in = [&](int64_t first, int64_t last, const char* which) {
    std::vector<int64_t> samples = table_.starts_of_spans(first, last, span());
    require(!samples.empty(), table_.first_shard().path.string(), ": a sample reaches over ", span(),
            " rows of one file, and none fits in the ", last - first, " rows", which);
    return samples;
  };
  split.train = samples_in(0, end, share > 0 ? " that are left for training" : "");
  if (share > 0) split.validation = samples_in(end, all, " that data.validation holds back");
  return split;
}

std::map<std::string, int> TableSamples::ranks() const {
  std::map<std::string, int> found;
  for (const auto& encoder : encoders_) found.merge(encoder->ranks());
  return found;
}

Tensors TableSamples::gather(const BatchPart& part) {
  Tensors arrays;
  for (const auto& encoder : encoders_) encoder->encode(table_, part, arrays);
  return arrays;
}

bool TableSamples::is_slow() const {
  return std::ranges::any_of(encoders_, [&](const auto& encoder) { return encoder->is_slow(table_); });
}

std::vector<int64_t> TableSamples::lengths(std::span<const int64_t> samples) const {
  const auto ragged =
      std::ranges::find_if(encoders_, [&](const auto& of) { return of->length(table_, samples[0]).has_value(); });
  if (ragged == encoders_.end()) return {};
  std::vector<int64_t> found(samples.size());
  share_work(std::ssize(samples), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) found[i] = (*ragged)->length(table_, samples[i]).value_or(0);
  });
  return found;
}

}  // namespace tenon::tables
