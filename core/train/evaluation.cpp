#include "core/train/evaluation.hpp"

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

Tensor sum_of_arrays(const Tensor& a, const Tensor& b, const Measure& metric) {
  require(a.shape() == b.shape(), "the ", metric.name, " gave ", a, " for one batch and ", b, " for another");
  Tensor sum = a.allocated();
  std::transform(a.data<double>(), a.data<double>() + a.count(), b.data<double>(), sum.data<double>(), std::plus());
  return sum;
}

/// Along axis 0.
Tensor joined_arrays(const std::vector<Tensor>& arrays, const Measure& metric) {
  if (arrays.size() == 1) return arrays[0];
  Shape shape = arrays[0].shape();
  std::vector<double> elements;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Tensor& array = arrays[i];
    require(array.rank() > 0 && array.shape().slice(1) == shape.slice(1), "the ", metric.name, " gave ", arrays[0],
            " for one batch and ", array, " for another");
    if (i > 0) shape[0] += array.shape()[0];
    elements.insert(elements.end(), array.data<double>(), array.data<double>() + array.count());
  }
  return {shape, elements};
}

double run_result_op(const Measure& metric, const Tally& tally, Context context) {
  context.device = "cpu";
  context.stream = nullptr;
  const ir::Graph nothing;
  Compilation compilation(nothing, std::move(context));
  compilation.act_as("the " + metric.name);
  Emitter& emitter = compilation.emitter;
  const Values operands = {emitter.constant(joined_arrays(tally.arrays, metric)),
                           emitter.constant(Tensor::filled(DType::float64, {}, tally.mean.weight))};
  compilation.graph->add_output("result", emitter.emit(*metric.result_op, operands, metric.result_attributes, 1)[0]);
  return scalar_of(compilation.finish()->run({}, 0)[0]);
}

}  // namespace

void add_tallies(Tallies& totals, const Tallies& more, const Recipe& recipe) {
  const std::vector<Measure> measures = recipe.measures();
  totals.resize(measures.size());
  for (size_t i = 0; i < measures.size(); ++i) {
    totals[i].mean += more[i].mean;
    std::vector<Tensor>& arrays = totals[i].arrays;
    for (const Tensor& array : more[i].arrays) {
      if (arrays.empty() || measures[i].joins_rows) {
        arrays.push_back(array);
      } else {
        arrays[0] = sum_of_arrays(arrays[0], array, measures[i]);
      }
    }
  }
}

std::map<std::string, Mean> results_of(const Tallies& tallies, const TrainingSetup& setup) {
  const Recipe& recipe = setup.recipe;
  Mean loss{0, 1};
  for (size_t i = 0; i < recipe.losses.size(); ++i) loss.sum += recipe.losses[i].factor * tallies[i].mean.value();
  if (recipe.losses.size() == 1) loss = {recipe.losses[0].factor * tallies[0].mean.sum, tallies[0].mean.weight};
  std::map<std::string, Mean> results = {{"loss", loss}};
  const Tally* tally = tallies.data() + recipe.losses.size();
  for (const Measure& metric : recipe.metrics) {
    const auto result = [&] { return Mean{run_result_op(metric, *tally, setup.context), 1}; };
    results[metric.name] = metric.result_op != nullptr ? within([&] { return metric.name; }, result) : tally->mean;
    ++tally;
  }
  return results;
}

}  // namespace tenon
