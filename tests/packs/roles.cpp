// Ops that take over the roles for which the Builder asks.
#include <tenon/pack.hpp>

using namespace tenon;

TENON_OPS(pack) {
  pack.op("com.test", "Literal", 1)
      .role("constant")
      .output("y", any_type)
      .required<TensorView>("value")
      .expansion([](Rule& r) { return constant(r.attribute<TensorView>("value")); });

  pack.op("com.test", "Same", 1)
      .role("identity")
      .input("x", "T")
      .output("y", "T")
      .type("T", floats)
      .expansion([](Rule& r) { return r.input(0); });
}
