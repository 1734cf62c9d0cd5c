// Gated linear units: activation(A) * B.
#include "plugins/math/rules.hpp"

namespace tenon {
namespace {

Op define_gated(const Op& op, const char* activation) {
  return op.type("T", floats)
      .input("A", "T")
      .input("B", "T")
      .output("Y", "T")
      .shape([](Infer& c) {
        like_input(c);
        c.expect(1, "B", c.input(0).dims());
      })
      .expansion([activation](Rule& r) {
        const DType dtype = r.input(0).dtype();
        const Value gate = emit(activation, {cast(r.input(0), working_type(dtype))}, r.attributes());
        return cast(gate * cast(r.input(1), gate.dtype()), dtype);
      });
}

}  // namespace

TENON_OPS(pack) {
  define_gated(pack.op("SwiGLU", 28), "Swish").doc("Swish(A) * B").attribute("alpha", 1.0F);
  define_gated(pack.op("GeGLU", 29), "Gelu").doc("Gelu(A) * B").choice("approximate", {"none", "tanh"});
}

}  // namespace tenon
