// A pack with one differentiable op.
#include <tenon/pack.hpp>

static void cube(tenon::Call& call) {
  const auto scale = call.attribute<float>("scale");
  const float* x = call.in<float>(0);
  float* y = call.out<float>(0);
  tenon::parallel_for(call.input(0).count(), 16384, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = scale * x[i] * x[i] * x[i];
  });
}

TENON_OPS(pack) {
  pack.op("com.acme", "Cube", 1)
      .doc("y = scale * x^3")
      .input("x", "T")
      .output("y", "T")
      .type("T", tenon::floats)
      .attribute("scale", 1.0F)
      .shape(tenon::like_input)
      .gradient([](tenon::Gradient& g) {
        const tenon::Value x = g.input(0);
        g.set(0, g.output_grad(0) * (3 * g.attribute<float>("scale")) * x * x);
      })
      .kernel<float>(cube);
}
