// Random tensors.
#include "plugins/common/random.hpp"

#include <cmath>

#include "plugins/common/index_arithmetic.hpp"
#include "plugins/tensor/convert.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// Elements are drawn as doubles and converted this many at a time, which is also worth a thread.
constexpr int64_t batch = 1024;

RandomStream stream_of(const Call& call) { return RandomStream(call, call.attribute_or("seed", 0.0)); }

/// Fills output 0 batch by batch; `draw` gets the first element's position, the count, and where to put them.
void draw_output(const Call& call, const std::function<void(int64_t, int64_t, double*)>& draw) {
  const TensorView y = call.output(0);
  const Converter convert(DType::float64, y.dtype());
  parallel_for(y.count(), batch, [&](int64_t begin, int64_t end) {
    double values[batch];
    for (int64_t start = begin; start < end; start += batch) {
      const int64_t count = std::min(batch, end - start);
      draw(start, count, values);
      convert(values, count, y.raw() + start * size_of(y.dtype()));
    }
  });
}

void run_normal(Call& call) {
  const RandomStream stream = stream_of(call);
  const auto mean = call.attribute<double>("mean");
  const auto scale = call.attribute<double>("scale");
  draw_output(call, [&](int64_t start, int64_t count, double* values) {
    for (int64_t i = 0; i < count; ++i) values[i] = mean + scale * stream.normal(start + i);
  });
}

// A draw has no more bits than the output's mantissa, so that rounding does not take it up to 1.
void run_uniform(Call& call) {
  const RandomStream stream = stream_of(call);
  const auto low = call.attribute<double>("low");
  const DType dtype = call.output(0).dtype();
  const int bits = dtype == DType::float64 ? 53 : dtype == DType::float32 ? 24 : dtype == DType::float16 ? 11 : 8;
  const double step = std::ldexp(call.attribute<double>("high") - low, -bits);
  draw_output(call, [&](int64_t start, int64_t count, double* values) {
    for (int64_t i = 0; i < count; ++i)
      values[i] = low + step * static_cast<double>(stream.bits(start + i) >> (64 - bits));
  });
}

void run_bernoulli(Call& call) {
  const RandomStream stream = stream_of(call);
  const TensorView chances = call.input(0);
  draw_output(call, [&](int64_t start, int64_t count, double* values) {
    load_as(chances.dtype(), chances.raw() + start * size_of(chances.dtype()), count, values);
    for (int64_t i = 0; i < count; ++i) {
      require(values[i] >= 0 && values[i] <= 1, "the probability ", values[i], " is not in [0, 1]");
      values[i] = stream.uniform(start + i) < values[i] ? 1 : 0;
    }
  });
}

void set_drawn_type(const Infer& c, TypeSet allowed) {
  const DType dtype = c.has_attribute("dtype") ? c.attribute<DType>("dtype") : c.input(0).dtype();
  require(allowed.contains(dtype), "the output's type would be ", dtype, ", but must be one of ", allowed);
  c.set_dtype(0, dtype);
}

void infer_multinomial(Infer& c) {
  set_drawn_type(c, index_types);
  const auto samples = c.attribute<int64_t>("sample_size");
  require(samples >= 0, "sample_size is negative: ", samples);
  const Dims dims = c.dims(0, "input", 2);
  require(dims[1].raw() != 0, "there are no classes to draw from");
  c.set(0, {dims[0], samples});
}

Run prepare_multinomial(Prepare& p) {
  const int64_t classes = p.input(0).size(1);
  const auto scratch = p.scratch<double>(classes);
  return [=](Call& call) {
    const RandomStream stream = stream_of(call);
    const TensorView logits = call.input(0);
    const TensorView y = call.output(0);
    double* sums = scratch(call);
    for (int64_t row = 0; row < y.size(0); ++row) {
      load_as(logits.dtype(), logits.raw() + row * classes * size_of(logits.dtype()), classes, sums);
      const double peak = *std::max_element(sums, sums + classes);
      double total = 0;
      for (int64_t k = 0; k < classes; ++k) sums[k] = total += std::exp(sums[k] - peak);
      require(std::isfinite(total), "row ", row, " of the log-probabilities gives no distribution");
      for (int64_t i = row * y.size(1); i < (row + 1) * y.size(1); ++i) {
        const int64_t drawn = std::upper_bound(sums, sums + classes - 1, stream.uniform(i) * total) - sums;
        store_as(y.dtype(), &drawn, 1, y.raw() + i * size_of(y.dtype()));
      }
    }
  };
}

Op seeded(const Op& op) { return op.traits(trait::random).optional<float>("seed"); }

Op of_given_shape(const Op& op) {
  return seeded(op)
      .output("output", "T")
      .type("T", floats)
      .required<Ints>("shape")
      .attribute("dtype", DType::float32)
      .shape([](Infer& c) {
        set_drawn_type(c, floats);
        const auto shape = c.attribute<Ints>("shape");
        for (const int64_t size : shape) require(size >= 0, "shape has a negative size: ", shape);
        c.set(0, shape);
      });
}

Op like_its_input(const Op& op, TypeSet input_types, uint32_t input_flags, TypeSet output_types) {
  return seeded(op)
      .input("input", "T1", input_flags)
      .output("output", output_types)
      .type("T1", input_types)
      .optional<DType>("dtype")
      .shape([=](Infer& c) {
        set_drawn_type(c, output_types);
        like_input(c);
      })
      .gradient(zero_gradient);
}

Op normal(const Op& op) { return op.attribute("mean", 0.0F).attribute("scale", 1.0F).kernel(any_type, run_normal); }
Op uniform(const Op& op) { return op.attribute("low", 0.0F).attribute("high", 1.0F).kernel(any_type, run_uniform); }

}  // namespace

TENON_OPS(pack) {
  normal(of_given_shape(pack.op("RandomNormal", 1)).doc("Normal random numbers in the given shape."))
      .example("<shape = [3, 7]>");
  uniform(of_given_shape(pack.op("RandomUniform", 1)).doc("Uniform random numbers in the given shape."))
      .example("<shape = [3, 7]>");
  normal(like_its_input(pack.op("RandomNormalLike", 1), any_type, param::shape_only, floats)
             .doc("Normal random numbers in the input's shape."));
  uniform(like_its_input(pack.op("RandomUniformLike", 1), any_type, param::shape_only, floats)
              .doc("Uniform random numbers in the input's shape."));

  like_its_input(pack.op("Bernoulli", 15), floats, param::setting, numbers | DType::boolean)
      .doc("1 with each element's probability, and otherwise 0.")
      .kernel(floats, run_bernoulli);

  seeded(pack.op("Multinomial", 7))
      .doc("Draws classes, with replacement, from each row of unnormalized log-probabilities.")
      .input("input", "T1")
      .output("output", index_types)
      .type("T1", floats)
      .attribute("dtype", DType::int32)
      .attribute("sample_size", 1)
      .shape(infer_multinomial)
      .kernel(floats, prepare_multinomial);
}

}  // namespace tenon
