// The normalizations that need no batch statistics. Most are ai.tenon.Normalize on the last axes of some view.
#include "plugins/common/images.hpp"
#include "plugins/nn/normalization/row_kernels.hpp"

namespace tenon {
namespace {

constexpr float default_epsilon = 1e-5F;

/// The dims of a row, which are those of the scale and the bias.
Dims row_dims(const Signature& s) {
  return s.input(0).dims().slice(normalize_axis(s.attribute<int64_t>("axis"), s.input(0).rank()));
}

RowNorm row_norm(const Prepare& p) {
  return {row_dims(p).product().raw(), p.attribute<float>("epsilon"), p.attribute<bool>("centered")};
}

Run prepare_normalize(Prepare& p) {
  p.may_overwrite(0, 0);
  return [settings = row_norm(p)](Call& call) {
    RowNorm norm = settings;
    norm.scale = call.in<float>(1);
    norm.bias = call.in<float>(2);
    parallel_for(
        call.input(0).count() / norm.length, ceil_div(row_grain, norm.length), [&](int64_t begin, int64_t end) {
          const int64_t first = begin * norm.length;
          row_kernels().normalize_rows(norm, end - begin, call.in<float>(0) + first, call.out<float>(0) + first);
        });
  };
}

Run prepare_normalize_gradient(Prepare& p) {
  // Each part of the rows has sums of its own. Their number does not depend on the threads, so neither does the result.
  constexpr int64_t max_parts = 32;
  const RowNorm settings = row_norm(p);
  const int64_t length = settings.length;
  const int64_t rows = length == 0 ? 0 : p.input(0).count() / length;
  const int64_t parts = std::min({rows, ceil_div(rows * length, row_grain), max_parts});
  const int64_t sums_size = p.output(1) || p.output(2) ? 2 * length : 0;
  const auto scratch = p.scratch<float>(parts * sums_size);
  p.may_overwrite(0, 2);
  return [=](Call& call) {
    RowNorm norm = settings;
    norm.scale = call.in<float>(1);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        float* sums = sums_size > 0 ? scratch(call) + part * sums_size : nullptr;
        std::fill_n(sums, sums_size, 0.0F);
        const int64_t first = rows * part / parts;
        row_kernels().normalize_gradient_rows(norm, rows * (part + 1) / parts - first,
                                              call.in<float>(0) + first * length, call.in<float>(2) + first * length,
                                              call.out<float>(0) + first * length, sums);
      }
    });
    for (int i = 0; i < 2; ++i) {
      float* total = call.out<float>(1 + i);
      if (total == nullptr) continue;
      std::fill_n(total, length, 0.0F);
      for (int64_t part = 0; part < parts; ++part) {
        const float* sums = scratch(call) + part * sums_size + i * length;
        std::transform(total, total + length, sums, total, std::plus());
      }
    }
  };
}

/// The axes from `axis` to the last.
Value axes_from(Value x, int64_t axis) {
  if (x.has_rank()) axis = normalize_axis(axis, x.rank()) - x.rank();
  const Value end = axis < 0 ? scalar(DType::int64, 0) : emit("Size", {shape_of(x)});
  return emit("Range", {scalar(DType::int64, static_cast<double>(axis)), end, scalar(DType::int64, 1)});
}

/// The statistics of Normalize, in standard ops.
struct Moments {
  Moments(const Rule& r, Value x, bool centered) : axes(axes_from(x, r.attribute<int64_t>("axis"))) {
    mean = average(x);
    const Value deviation = centered ? x - mean : x;
    gain = 1 / emit("Sqrt", {average(deviation * deviation) + r.attribute<double>("epsilon")});
    normalized = deviation * gain;
  }

  Value average(Value x) const { return emit("ReduceMean", {x, axes}); }

  Value axes, mean, gain, normalized;
};

Value affine(Value x, Value scale, Value bias) {
  if (scale) x = x * scale;
  return bias ? x + bias : x;
}

Values expand_normalize(Rule& r) {
  return affine(Moments(r, r.input(0), r.attribute<bool>("centered")).normalized, r.input(1), r.input(2));
}

Values expand_normalize_gradient(Rule& r) {
  const bool centered = r.attribute<bool>("centered");
  const Moments m(r, r.input(0), centered);
  const Value dy = r.input(2);
  const Value g = affine(dy, r.input(1), Value());
  const Value residue = (centered ? g - m.average(g) : g) - m.normalized * m.average(g * m.normalized);
  const Value row = expand(scalar(dy.dtype(), 0), shape_of(dy, r.attribute<int64_t>("axis")));
  return {m.gain * residue, sum_like(dy * m.normalized, row), sum_like(dy, row)};
}

/// Whether a scale or a bias that broadcasts to x surely has the shape of a whole row.
bool fills_row(Value parameter, Value x, int64_t axis) {
  if (!parameter) return true;
  if (!parameter.has_shape() || !x.has_rank()) return false;
  const Shape shape = parameter.shape();
  return shape.size() == x.rank() - normalize_axis(axis, x.rank()) && std::count(shape.begin(), shape.end(), 1) == 0;
}

DType stash_type(const Rule& r) {
  const auto dtype = r.attribute<DType>("stash_type");
  require(floats.contains(dtype), "stash_type is ", dtype, ", but a float type is expected");
  return dtype;
}

/// Statistics are always taken in float32 or better, whatever stash_type allows.
Value normalize_last_axes(const Rule& r, bool centered) {
  stash_type(r);
  const Value x = r.input(0);
  const Value scale = r.input(1);
  const Value bias = r.input(2);
  const auto axis = r.attribute<int64_t>("axis");
  const Attributes attributes{{"axis", axis}, {"epsilon", r.attribute<double>("epsilon")}, {"centered", centered}};
  if (scale.dtype() == x.dtype() && fills_row(scale, x, axis) && fills_row(bias, x, axis)) {
    return emit("ai.tenon.Normalize", {x, scale, bias}, attributes);
  }
  const Value y = affine(cast(emit("ai.tenon.Normalize", {x}, attributes), scale.dtype()), scale, bias);
  if (x.has_rank() && y.has_rank()) {
    require(!differs(x.dims(), y.dims()), "the scale and the bias would widen X from ", x.dims(), " to ", y.dims());
  }
  return y;
}

Values layer_normalization(Rule& r) {
  const Value y = normalize_last_axes(r, true);
  if (!r.output(1) && !r.output(2)) return y;
  const Value x = r.input(0);
  const Moments moments(r, halves.contains(x.dtype()) ? cast(x, DType::float32) : x, true);
  return {y, cast(moments.mean, stash_type(r)), cast(moments.gain, stash_type(r))};
}

/// Normalizes a view of the input from axis 2 on, and applies a scale and a bias per channel.
Value normalize_groups(const Rule& r, Value groups) {
  Value y = emit("ai.tenon.Normalize", {groups}, {{"axis", 2}, {"epsilon", r.attribute<double>("epsilon")}});
  if (groups != r.input(0)) y = reshape(y, shape_of(r.input(0)));
  for (const Value parameter : {r.input(1), r.input(2)}) {
    if (!parameter.has_rank() || !y.has_rank()) continue;
    require(!differs(parameter.dims(), {y.dim(1)}), "the scale or the bias has the shape ", parameter.dims(), ", but [",
            y.dim(1), "] is expected");
  }
  return affine(y, per_channel(r.input(1), y), per_channel(r.input(2), y));
}

Values group_normalization(Rule& r) {
  stash_type(r);
  return normalize_groups(r, split_axis(r.input(0), 1, r.attribute<int64_t>("num_groups")));
}

/// Opset 18 had a scale and a bias per group.
Values legacy_group_normalization(Rule& r) {
  const Value channels = shape_of(split_axis(r.input(0), 1, r.attribute<int64_t>("num_groups")), 1, 3);
  const auto repeated = [&](Value parameter) { return merge_axes(expand(unsqueeze(parameter, {1}), channels), 0); };
  return emit("GroupNormalization", {r.input(0), repeated(r.input(1)), repeated(r.input(2))}, r.attributes());
}

Values lp_normalization(Rule& r) {
  const Value x = r.input(0);
  const auto p = r.attribute<int>("p");
  require(p == 1 || p == 2, "p is ", p, ", but must be 1 or 2");
  const Ints axis{r.attribute<int64_t>("axis")};
  const Value norm = lp_norm(x, p, [&](Value powers) { return reduce("ReduceSum", powers, axis, true); });
  return x / where(equal(norm, scalar(x.dtype(), 0)), 1, norm);
}

Values mean_variance_normalization(Rule& r) {
  const auto epsilon = r.attribute<double>("epsilon");
  const auto axes = r.attribute<Ints>("axes");
  const auto average = [&](Value x) { return reduce("ReduceMean", x, axes, true); };
  const DType dtype = r.input(0).dtype();
  const Value x = cast(r.input(0), halves.contains(dtype) ? DType::float32 : dtype);
  const Value deviation = x - average(x);
  return cast(deviation / (lp_norm(deviation, 2, average) + epsilon), dtype);
}

/// [N, C, rest] is a channels-last image whose one spatial axis is C.
Values local_response_normalization(Rule& r) {
  const Value x = r.input(0);
  const auto size = r.attribute<int64_t>("size");
  require(size > 0, "size is ", size, ", but must be positive");
  const Value means =
      emit("ai.tenon.ChannelsLastAveragePool", {merge_axes(x * x, 2)},
           {{"kernel_shape", Ints{size}}, {"pads", Ints{(size - 1) / 2, size / 2}}, {"count_include_pad", 1}});
  const Value base = reshape(means, shape_of(x)) * r.attribute<double>("alpha") + r.attribute<double>("bias");
  return x * emit("Pow", {base, scalar(x.dtype(), -r.attribute<double>("beta"))});
}

Op row_schema(Op op) {
  return op.input("X", "T").type("T", floats).attribute("axis", -1).attribute("epsilon", default_epsilon);
}

Op layer_schema(const Pack& pack, int since, const char* scale_type) {
  return row_schema(pack.op("LayerNormalization", since))
      .doc("Gives the axes from `axis` on mean 0 and variance 1, then scales and shifts.")
      .input("Scale", scale_type)
      .input("B", scale_type, param::optional)
      .output("Y", scale_type)
      .output("Mean", floats, param::optional)
      .output("InvStdDev", floats, param::optional)
      .attribute("stash_type", DType::float32);
}

Values upgrade_layer_normalization(Rule& r) {
  if (r.input(1).dtype() != r.input(0).dtype()) return layer_normalization(r);
  return emit(r.output_count(), "LayerNormalization", r.inputs(), r.attributes());
}

Op group_schema(const Pack& pack, int since) {
  return pack.op("GroupNormalization", since)
      .doc("Gives each group of an image's channels mean 0 and variance 1, then scales and shifts.")
      .input("X", "T")
      .input("scale", "T")
      .input("bias", "T")
      .output("Y", "T")
      .type("T", floats)
      .required<int64_t>("num_groups")
      .attribute("epsilon", default_epsilon);
}

void add_normalize(const Pack& pack) {
  row_schema(pack.op("ai.tenon", "Normalize", 1))
      .doc("LayerNormalization, or unless centered RMSNormalization, with a scale and a bias that do not broadcast.")
      .input("scale", "T", param::optional)
      .input("bias", "T", param::optional)
      .output("Y", "T")
      .attribute("centered", 1)
      .shape([](Infer& c) {
        c.expect(1, "the scale", row_dims(c));
        c.expect(2, "the bias", row_dims(c));
        like_input(c);
      })
      .gradient([](Gradient& g) {
        const Values found =
            emit(3, "ai.tenon.NormalizeGrad", {g.input(0), g.input(1), g.output_grad(0)}, g.attributes());
        for (int i = 0; i < 3; ++i) g.set(i, found[i]);
      })
      .expansion(expand_normalize)
      .kernel<float>(prepare_normalize);

  row_schema(pack.op("ai.tenon", "NormalizeGrad", 1))
      .doc("The gradients of Normalize.")
      .input("scale", "T", param::optional)
      .input("dY", "T")
      .output("dX", "T")
      .output("dscale", "T", param::optional)
      .output("dbias", "T", param::optional)
      .attribute("centered", 1)
      .shape([](Infer& c) {
        c.expect(1, "the scale", row_dims(c));
        c.expect(2, "dY", c.input(0).dims());
        like_input(c);
        c.set(1, row_dims(c));
        c.set(2, row_dims(c));
      })
      .expansion(expand_normalize_gradient)
      .kernel<float>(prepare_normalize_gradient);
}

}  // namespace

TENON_OPS(pack) {
  add_normalize(pack);

  // Before ONNX had it, ONNX Runtime wrote it into the default domain, and let the scale have a type of its own.
  layer_schema(pack, 1, "V").type("V", floats).expansion(upgrade_layer_normalization);
  layer_schema(pack, 17, "T")
      .expansion(layer_normalization)
      .example(
          "(float[3, 19] x, float[19] s, float[19] b) => (float[3, 19] y) { n = LayerNormalization(x, s)  "
          "y = Add(n, b) }");

  row_schema(pack.op("RMSNormalization", 23))
      .doc("Divides the axes from `axis` on by their root mean square, then scales.")
      .input("scale", "V")
      .output("Y", "V")
      .type("V", floats)
      .attribute("stash_type", DType::float32)
      .expansion([](Rule& r) { return normalize_last_axes(r, false); });

  pack.op("InstanceNormalization", 6)
      .doc("Gives each channel of each image mean 0 and variance 1, then scales and shifts.")
      .input("input", "T")
      .input("scale", "T")
      .input("B", "T")
      .output("output", "T")
      .type("T", floats)
      .attribute("epsilon", default_epsilon)
      .expansion([](Rule& r) { return normalize_groups(r, r.input(0)); })
      .example("[2, 3, 19], [3], [3]");

  group_schema(pack, 21)
      .attribute("stash_type", DType::float32)
      .expansion(group_normalization)
      .example("[2, 4, 5], [4], [4] <num_groups = 2>");
  group_schema(pack, 18).expansion(legacy_group_normalization).example("[2, 4, 5], [2], [2] <num_groups = 2>");

  pack.op("LpNormalization", 1)
      .doc("Divides by the 1-norm or the 2-norm along an axis, unless that is 0.")
      .input("input", "T")
      .output("output", "T")
      .type("T", floats)
      .attribute("axis", -1)
      .attribute("p", 2)
      .expansion(lp_normalization);

  pack.op("MeanVarianceNormalization", 9)
      .doc("Subtracts the mean over some axes, and divides by the standard deviation.")
      .input("X", "T")
      .output("Y", "T")
      .type("T", floats)
      .attribute("axes", Ints{0, 2, 3})
      .attribute("epsilon", 1e-9F)
      .expansion(mean_variance_normalization);

  pack.op("LRN", 1)
      .doc("x / (bias + alpha * the mean square of `size` neighbouring channels)^beta")
      .input("X", "T")
      .output("Y", "T")
      .type("T", floats)
      .required<int64_t>("size")
      .attribute("alpha", 1e-4F)
      .attribute("beta", 0.75F)
      .attribute("bias", 1.0F)
      .expansion(local_response_normalization)
      .example("[2, 5, 3] <size = 3>");
}

}  // namespace tenon
