// A loss and an optimizer that only a pack knows, and an op without a gradient.
#include <tenon/pack.hpp>

using namespace tenon;

TENON_OPS(pack) {
  pack.op("com.test", "QuarticLoss", 1)
      .role("loss:quartic")
      .role("metric:quartic_error")
      .role("minimized_metric:quartic_error")
      .role("metric:quartic_score")
      .input("output", "T")
      .input("target", "T")
      .output("sum", "T")
      .output("weight", "T")
      .type("T", floats)
      .attribute("factor", 1.0)
      .expansion([](Rule& r) -> Values {
        const Value error = r.input(0) - r.input(1);
        return {reduce("ReduceSum", error * error * error * error) * r.attribute<double>("factor"),
                cast(emit("Size", {error}), error.dtype())};
      });

  // Steps by the sign of the sum of all gradients so far.
  pack.op("com.test", "SignSum", 1)
      .role("optimizer:sign_sum")
      .state("weight", "T", 0)
      .input("gradient", "T")
      .input("rate", DType::float64)
      .input("step", DType::int64)
      .input("scale", DType::float64)
      .output("new_weight", "T")
      .type("T", floats)
      .attribute("lr", 0.5)
      .expansion([](Rule& r) {
        const Value earlier = variable("sum", r.input(0));
        const Value sum = emit("ai.tenon.Assign", {earlier, earlier + r.input(1)});
        return r.input(0) - cast(r.input(2), sum.dtype()) * emit("Sign", {sum});
      });

  pack.op("com.test", "Opaque", 1)
      .input("x", "T")
      .output("y", "T")
      .type("T", floats)
      .shape(like_input)
      .kernel(floats, view_input);
}
