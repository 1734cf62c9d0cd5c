// BatchNormalization. With fixed statistics it is arithmetic per channel, which folds into a convolution before it.
#include <cmath>

#include "plugins/common/images.hpp"
#include "plugins/nn/normalization/row_kernels.hpp"

namespace tenon {
namespace {

/// A channels-last batch as a matrix, cut into parts whose sums are taken in float and combined in double. The parts
/// do not depend on the threads.
class Batch {
 public:
  explicit Batch(Prepare& p)
      : columns(p.input(0).size(-1)),
        rows(p.input(0).shape().product(0, p.input(0).rank() - 1)),
        parts(ceil_div(rows, std::clamp(rows / usual_parts, min_part_rows, max_part_rows))),
        epsilon_(p.attribute<double>("epsilon")),
        relu_(p.attribute<bool>("relu")),
        sums_(p.scratch<float>(parts * 2 * columns)),
        gains_(p.scratch<float>(columns)) {}

  int64_t first_row(int64_t part) const { return rows * part / parts; }
  int64_t part_rows(int64_t part) const { return first_row(part + 1) - first_row(part); }
  float* sums(const Call& call, int64_t part) const { return sums_(call) + part * 2 * columns; }
  double inverse_deviation(float variance) const { return 1 / std::sqrt(variance + epsilon_); }

  /// Calls f(part, its first element).
  template <class F>
  void for_parts(const F& f) const {
    parallel_for(parts, ceil_div(row_grain, min_part_rows * columns), [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) f(part, first_row(part) * columns);
    });
  }

  ColumnNorm norm(const Call& call, const float* mean, const float* variance) const {
    const float* scale = call.in<float>(1);
    for (int64_t c = 0; c < columns; ++c)
      gains_(call)[c] = static_cast<float>(scale[c] * inverse_deviation(variance[c]));
    return {columns, mean, gains_(call), call.in<float>(2), relu_};
  }

  int64_t columns, rows, parts;

 private:
  static constexpr int64_t usual_parts = 64;      // enough for the threads, and few enough to combine on one
  static constexpr int64_t min_part_rows = 32;    // beside which the two rows of sums are small
  static constexpr int64_t max_part_rows = 1024;  // whose sums lose few digits in float

  double epsilon_;
  bool relu_;
  Scratch<float> sums_, gains_;
};

void normalize_batch(const Batch& batch, const Call& call) {
  const float* x = call.in<float>(0);
  float* mean = call.out<float>(1);
  float* variance = call.out<float>(2);
  batch.for_parts([&](int64_t part, int64_t first) {
    row_kernels().column_moments(batch.part_rows(part), batch.columns, x + first, batch.sums(call, part));
  });
  // Each part's moments are about its own first row. Move them to the batch's.
  for (int64_t c = 0; c < batch.columns; ++c) {
    double sum = 0;
    double squares = 0;
    for (int64_t part = 0; part < batch.parts; ++part) {
      const float* sums = batch.sums(call, part);
      const double shift = double{x[batch.first_row(part) * batch.columns + c]} - x[c];
      const double moved = sums[c] + shift * static_cast<double>(batch.part_rows(part));
      sum += moved;
      squares += sums[batch.columns + c] + shift * (sums[c] + moved);
    }
    const auto count = static_cast<double>(batch.rows);
    mean[c] = static_cast<float>(batch.rows > 0 ? x[c] + sum / count : 0);
    variance[c] = static_cast<float>(batch.rows > 0 ? std::max((squares - sum * sum / count) / count, 0.0) : 0);
  }
  const ColumnNorm norm = batch.norm(call, mean, variance);
  batch.for_parts([&](int64_t part, int64_t first) {
    row_kernels().normalize_columns(norm, batch.part_rows(part), x + first, call.out<float>(0) + first);
  });
}

void normalize_batch_gradient(const Batch& batch, const Call& call, float* fit) {
  const float* x = call.in<float>(0);
  const float* variance = call.in<float>(4);
  const float* dy = call.in<float>(5);
  const ColumnNorm norm = batch.norm(call, call.in<float>(3), variance);
  batch.for_parts([&](int64_t part, int64_t first) {
    row_kernels().column_gradient_sums(norm, batch.part_rows(part), x + first, dy + first, batch.sums(call, part));
  });
  for (int64_t c = 0; c < batch.columns; ++c) {
    double plain = 0;
    double products = 0;
    for (int64_t part = 0; part < batch.parts; ++part) {
      plain += batch.sums(call, part)[c];
      products += batch.sums(call, part)[batch.columns + c];
    }
    const double inverse = batch.inverse_deviation(variance[c]);
    call.out<float>(1)[c] = static_cast<float>(products * inverse);
    call.out<float>(2)[c] = static_cast<float>(plain);
    fit[c] = static_cast<float>(plain / static_cast<double>(batch.rows));
    fit[batch.columns + c] = static_cast<float>(products * inverse * inverse / static_cast<double>(batch.rows));
  }
  batch.for_parts([&](int64_t part, int64_t first) {
    row_kernels().normalize_gradient_columns(norm, batch.part_rows(part), x + first, dy + first, fit,
                                             call.out<float>(0) + first);
  });
}

/// Input 0 is an image, as is output 0. The other outputs, and inputs up to 4, are vectors.
void infer_batch(Infer& c) {
  like_input(c);
  const Dims channels{c.input(0).dim(-1)};
  const char* const names[] = {"scale", "B", "mean", "var"};
  for (int i = 0; i < 4; ++i) c.expect(i + 1, names[i], channels);
  c.expect(5, "dY", c.input(0).dims());
  c.set(1, channels);
  c.set(2, channels);
}

Value row_count(Value x) { return cast(reduce("ReduceProd", shape_of(x, 0, -1)), x.dtype()); }

Values expand_normalize_batch(Rule& r) {
  const Value x = r.input(0);
  const Value mean = sum_like(x, r.input(1)) / row_count(x);
  const Value deviation = x - mean;
  const Value variance = sum_like(deviation * deviation, mean) / row_count(x);
  const Value y = deviation * (r.input(1) / emit("Sqrt", {variance + r.attribute<double>("epsilon")})) + r.input(2);
  return {r.attribute<bool>("relu") ? emit("Relu", {y}) : y, mean, variance};
}

Values expand_normalize_batch_gradient(Rule& r) {
  const Value x = r.input(0);
  const Value inverse = 1 / emit("Sqrt", {r.input(4) + r.attribute<double>("epsilon")});
  const Value normalized = (x - r.input(3)) * inverse;
  Value g = r.input(5);
  if (r.attribute<bool>("relu")) g = where(normalized * r.input(1) + r.input(2) <= 0, 0, g);
  const Value dscale = sum_like(g * normalized, inverse);
  const Value dbias = sum_like(g, inverse);
  return {(g - (dbias + normalized * dscale) / row_count(x)) * (r.input(1) * inverse), dscale, dbias};
}

void normalize_batch_rule(Gradient& g) {
  const Value x = g.input(0);
  const Value dy = g.output_grad(0) ? g.output_grad(0) : zeros_like(x);
  const Values found =
      emit(3, "ai.tenon.NormalizeBatchGrad", g.inputs().append({g.output(1), g.output(2), dy}), g.attributes());
  Value dx = found[0];
  if (g.output_grad(1)) dx = dx + g.output_grad(1) / row_count(x);
  if (g.output_grad(2)) dx = dx + (x - g.output(1)) * (2 * g.output_grad(2) / row_count(x));
  g.set(0, dx);
  g.set(1, found[1]);
  g.set(2, found[2]);
}

Values fuse_relu(Rule& r) {
  const Node norm = r.input(0).producer("ai.tenon.NormalizeBatch");
  if (!norm || norm.attribute<bool>("relu") || !r.input(0).used_once()) return {};
  const Values fused =
      emit(3, "ai.tenon.NormalizeBatch", norm.inputs(), {{"epsilon", norm.attribute<double>("epsilon")}, {"relu", 1}});
  replace(norm.output(1), fused[1]);
  replace(norm.output(2), fused[2]);
  return fused[0];
}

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

Op kernel_schema(const Pack& pack, const char* name) {
  return pack.op("ai.tenon", name, 1)
      .input("X", "T")
      .input("scale", "T")
      .input("B", "T")
      .type("T", floats)
      .attribute("epsilon", 1e-5F)
      .attribute("relu", 0)
      .shape(infer_batch);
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

  kernel_schema(pack, "NormalizeBatch")
      .doc("BatchNormalization of channels-last data by its own statistics, and then Relu if asked.")
      .output("Y", "T")
      .output("mean", "T")
      .output("var", "T")
      .gradient(normalize_batch_rule)
      .expansion(expand_normalize_batch)
      .kernel<float>([](Prepare& p) -> Run {
        p.may_overwrite(0, 0);
        return [batch = Batch(p)](Call& call) { normalize_batch(batch, call); };
      })
      .example(
          "(float[6, 3] x, float[3] s, float[3] b) => (float[6, 3] y) { "
          "n, m, v = ai.tenon.NormalizeBatch(x, s, b)  y = Relu(n) }");

  kernel_schema(pack, "NormalizeBatchGrad")
      .doc("The gradients of NormalizeBatch.")
      .input("mean", "T")
      .input("var", "T")
      .input("dY", "T")
      .output("dX", "T")
      .output("dscale", "T")
      .output("dB", "T")
      .expansion(expand_normalize_batch_gradient)
      .kernel<float>([](Prepare& p) -> Run {
        p.may_overwrite(0, 5);
        const Batch batch(p);
        const auto fit = p.scratch<float>(2 * batch.columns);
        return [=](Call& call) { normalize_batch_gradient(batch, call, fit(call)); };
      });

  pack.rewrite("fuse Relu into batch normalization", "Relu", Stage::recognize, fuse_relu);
}

}  // namespace tenon
