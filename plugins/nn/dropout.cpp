// Dropout.
#include "plugins/common/random.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

constexpr double default_ratio = 0.5;
/// Elements that are worth a thread.
constexpr int64_t dropout_grain = 4096;

template <class T>
void dropout(Call& call, T /*type*/) {
  const bool training = call.input(2) && call.input(2).scalar<bool>();
  const double given = call.input(1) ? call.input(1).scalar<double>() : default_ratio;
  const double ratio = training ? given : 0;
  require(ratio >= 0 && ratio < 1, "ratio is ", ratio, ", but must be in [0, 1)");
  const auto threshold = static_cast<uint64_t>(ratio * 0x1p64);
  const T factors[] = {0, static_cast<T>(1 / (1 - ratio))};

  const RandomStream random(call, static_cast<double>(call.attribute_or<int64_t>("seed", 0)));
  const T* x = call.in<T>(0);
  T* y = call.out<T>(0);
  bool* mask = call.out<bool>(1);
  parallel_for(call.input(0).count(), dropout_grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const bool kept = random.bits(i) >= threshold;
      y[i] = x[i] * factors[kept ? 1 : 0];
      if (mask != nullptr) mask[i] = kept;
    }
  });
}

Values keep_all(Value x) { return {emit("Identity", {x}), expand(scalar(DType::boolean, 1), shape_of(x))}; }

Values simplify_inference(Rule& r) {
  const Value training = r.input(2);
  if (training && (!training.constant() || training.constant().scalar<bool>())) return {};
  return keep_all(r.input(0));
}

void dropout_gradient(Gradient& g) {
  const Value dy = g.output_grad(0);
  Value mask = g.output(1);
  if (!mask) {
    const Values forward = emit(2, "Dropout", g.inputs(), g.attributes());
    replace(g.output(0), forward[0]);
    mask = forward[1];
  }
  const Value ratio = g.input(1) ? cast(g.input(1), dy.dtype()) : scalar(dy.dtype(), default_ratio);
  const Value factor = reshape(where(g.input(2), 1 / (1 - ratio), 1), ints({}));
  g.set(0, where(mask, dy * factor, 0));
  g.zero(1);
}

/// Before opset 12 no input tells the mode, so it drops in training steps, unless opset 6 says `is_test`.
Values legacy_dropout(Rule& r) {
  if (r.attribute_or("is_test", false) || !r.training()) return keep_all(r.input(0));
  const Value ratio = scalar(DType::float32, r.attribute<double>("ratio"));
  return emit(2, "Dropout", {r.input(0), ratio, scalar(DType::boolean, 1)});
}

Values legacy_dropout_with_float_mask(Rule& r) {
  const Values results = legacy_dropout(r);
  return {results[0], cast(results[1], r.input(0).dtype())};
}

Op schema(const Pack& pack, int since, Constraint mask) {
  return pack.op("Dropout", since)
      .doc("In training, zeroes each element with the probability `ratio` and divides the others by 1 - ratio.")
      .input("data", "T")
      .output("output", "T")
      .output("mask", mask, param::optional)
      .type("T", floats | small_floats);
}

}  // namespace

TENON_OPS(pack) {
  schema(pack, 12, DType::boolean)
      .input("ratio", floats, param::optional | param::setting)
      .input("training_mode", DType::boolean, param::optional | param::training_only)
      .optional<int64_t>("seed")
      .traits(trait::random)
      .simplify(simplify_inference)
      .shape([](Infer& c) {
        c.set(0, c.input(0).dims());
        c.set(1, c.input(0).dims());
      })
      .gradient(dropout_gradient)
      .kernel<float, double>([](Call& call, auto type) { dropout(call, type); })
      .example("[3, 37], []{0.5}, []{1} -> 2");

  schema(pack, 10, DType::boolean).attribute("ratio", default_ratio).expansion(legacy_dropout);
  schema(pack, 7, "T").attribute("ratio", default_ratio).expansion(legacy_dropout_with_float_mask);
  schema(pack, 6, "T")
      .attribute("ratio", default_ratio)
      .attribute("is_test", 0)
      .expansion(legacy_dropout_with_float_mask);
}

}  // namespace tenon
