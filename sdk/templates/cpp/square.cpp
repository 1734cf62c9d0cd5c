#include <tenon/pack.hpp>

namespace {

template <class T>
void square(tenon::Call& call) {
  const auto scale = call.attribute<T>("scale");
  const T* x = call.in<T>(0);
  T* y = call.out<T>(0);
  tenon::parallel_for(call.input(0).count(), 16384, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) y[i] = scale * x[i] * x[i];
  });
}

/// dx = 2 scale x dy, in ops that any device has.
void square_gradient(tenon::Gradient& g) { g.set(0, 2 * g.attribute<double>("scale") * g.input(0) * g.output_grad(0)); }

}  // namespace

TENON_OPS(pack) {
  pack.op("@domain@", "Square", 1)
      .doc("y = scale * x^2")
      .input("x", "T")
      .output("y", "T")
      .type("T", tenon::floats)
      .attribute("scale", 1.0)
      .example("[2, 3] <scale = 0.5>")
      .shape(tenon::like_input)
      .gradient(square_gradient)
      .kernel<float>(square<float>)
      .kernel<double>(square<double>);
}
