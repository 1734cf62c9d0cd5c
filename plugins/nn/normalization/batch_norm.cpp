// BatchNormalization. With fixed statistics it is arithmetic per channel, which folds into a convolution before it.
#include "plugins/common/images.hpp"

namespace tenon {
namespace {

/// The operands of BatchNormalization, in the type in which it computes.
struct Operands {
  Value x, scale, bias, mean, variance;
};

Value with_fixed_statistics(const Operands& in, double epsilon) {
  const Value gain = in.scale / emit("Sqrt", {in.variance + epsilon});
  return (in.x - per_channel(in.mean, in.x)) * per_channel(gain, in.x) + per_channel(in.bias, in.x);
}

/// The result, and the batch's mean and variance.
Values with_batch_statistics(const Operands& in, double epsilon) {
  const Value x = in.x;
  Value image = x;
  if (!x.has_rank()) image = merge_axes(x, 2);
  if (x.has_rank() && x.rank() == 1) image = unsqueeze(x, {1});
  const int rank = x.has_rank() ? image.rank() : 3;
  Values results = emit(3, "ai.tenon.NormalizeBatch",
                        {rank > 2 ? to_channels_last(image, rank) : image, in.scale, in.bias}, {{"epsilon", epsilon}});
  if (rank > 2) results[0] = to_channels_first(results[0], rank);
  if (image != x) results[0] = reshape(results[0], shape_of(x));
  return results;
}

Values batch_normalization(Rule& r) {
  const Value x = r.input(0);
  const DType wide = halves.contains(x.dtype()) ? DType::float32 : x.dtype();
  const auto vector = [&](int i, const char* name) {
    const Value given = r.input(i);
    if (given.has_rank() && x.has_rank()) {
      const Dims expected{x.rank() == 1 ? 1 : x.dim(1)};
      require(!differs(given.dims(), expected), name, " has the shape ", given.dims(), ", but ", expected,
              " is expected");
    }
    return cast(given, wide);
  };
  const Operands in{cast(x, wide), vector(1, "scale"), vector(2, "B"), vector(3, "input_mean"), vector(4, "input_var")};
  const auto epsilon = r.attribute<double>("epsilon");
  if (!r.attribute<bool>("training_mode"))
    return {cast(with_fixed_statistics(in, epsilon), x.dtype()), r.input(3), r.input(4)};

  const Values batch = with_batch_statistics(in, epsilon);
  // An empty batch has no statistics, and leaves the running ones as they are.
  const Value has_samples = emit("Size", {x}) > 0;
  const double step = 1 - r.attribute<double>("momentum");
  const auto updated = [&](Value running, Value found) {
    return cast(running + where(has_samples, found - running, 0) * step, r.input(3).dtype());
  };
  return {cast(batch[0], x.dtype()), updated(in.mean, batch[1]), updated(in.variance, batch[2])};
}

/// Before opset 14, asking for the statistics meant training. Without `spatial`, each element of an image is a channel.
Values legacy_batch_normalization(Rule& r) {
  const bool training = (r.output(1) || r.output(2) || r.output(3) || r.output(4)) && !r.attribute<bool>("is_test");
  const bool flattens = !r.attribute<bool>("spatial");
  Values inputs = r.inputs();
  for (int i = 0; i < r.input_count() && flattens; ++i) inputs[i] = merge_axes(inputs[i], i == 0 ? 1 : 0);
  const auto normalize = [&](double momentum) {
    return emit(training ? 3 : 1, "BatchNormalization", inputs,
                {{"epsilon", r.attribute<double>("epsilon")}, {"momentum", momentum}, {"training_mode", training}});
  };
  Values results = normalize(r.attribute<double>("momentum"));
  if (training) {
    // With no momentum, the running statistics are the batch's own.
    inputs[3] = inputs[4] = zeros_like(inputs[3]);
    const Values saved = normalize(0);
    results.append({saved[1], saved[2]});
  }
  for (size_t i = 0; i < results.size() && flattens; ++i)
    results[i] = reshape(results[i], shape_of(r.input(i == 0 ? 0 : 3)));
  return results;
}

constexpr uint32_t statistic = param::optional | param::training_only;

Op schema(const Pack& pack, int since) {
  const bool is_new = since >= 14;
  return pack.op("BatchNormalization", since)
      .doc("Normalizes each channel by given statistics, or in training by the batch's, then scales and shifts.")
      .input("X", "T")
      .input("scale", "T1")
      .input("B", "T1")
      .state(is_new ? "input_mean" : "mean", "T2", 1, param::setting)
      .state(is_new ? "input_var" : "var", "T2", 2, param::setting)
      .output("Y", "T")
      .output("running_mean", "T2", statistic)
      .output("running_var", "T2", statistic)
      .type("T", floats)
      .type("T1", floats)
      .type("T2", floats)
      .attribute("epsilon", 1e-5F)
      .attribute("momentum", 0.9F);
}

}  // namespace

TENON_OPS(pack) {
  schema(pack, 14)
      .attribute("training_mode", 0, param::training_only)
      .expansion(batch_normalization)
      .example("[2, 3, 4, 5], [3], [3], [3], [3] in 0.5..1")
      .example("[2, 3, 4, 5], [3], [3], [3], [3] in 0.5..1 -> 3 <training_mode = 1>");

  schema(pack, 6)
      .output("saved_mean", "T2", statistic)
      .output("saved_var", "T2", statistic)
      .attribute("is_test", 0)
      .attribute("spatial", 1)
      .expansion(legacy_batch_normalization);
}

}  // namespace tenon
