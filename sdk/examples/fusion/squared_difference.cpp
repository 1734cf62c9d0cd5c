// A fusion: Mul(d, d) of d = Sub(a, b) becomes one op, and one pass over memory.
#include <tenon/pack.hpp>

using namespace tenon;

static void squared_difference(Call& call) {
  const float* a = call.in<float>(0);
  const float* b = call.in<float>(1);
  float* y = call.out<float>(0);
  parallel_for(call.output(0).count(), 16384, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = (a[i] - b[i]) * (a[i] - b[i]);
  });
}

/// Returns the values that replace the Mul's outputs, or nothing to decline.
static Values fuse(Rule& mul) {
  const Value difference = mul.input(0);
  const Node sub = difference.producer("Sub");
  if (!sub || mul.input(1) != difference || difference.use_count() != 2) return {};
  if (difference.dtype() != DType::float32 || sub.input(0).dims() != sub.input(1).dims()) return {};
  return emit("com.acme.SquaredDifference", sub.inputs());
}

TENON_OPS(pack) {
  pack.op("com.acme", "SquaredDifference", 1)
      .doc("y = (a - b)^2, without broadcasting")
      .input("a", DType::float32)
      .input("b", DType::float32)
      .output("y", DType::float32)
      .example("(float[4, 5] a, float[4, 5] b) => (float[4, 5] y) { d = Sub(a, b)  y = Mul(d, d) }")
      .shape([](Infer& c) {
        c.expect(1, "b", c.input(0).dims());
        like_input(c);
      })
      // For a gradient, another device or standard ONNX.
      .expansion([](Rule& r) {
        const Value difference = r.input(0) - r.input(1);
        return difference * difference;
      })
      .kernel<float>(squared_difference);
  pack.rewrite("squared difference", "Mul", Stage::simplify, fuse);
}
