// A faster kernel for an op that another pack defines: Det of 3 x 3 matrices, by the triple product. Every other Det
// keeps the first-party kernel, and all keep its schema, shape rule and gradient.
#include <tenon/pack.hpp>

static bool is_3_by_3(const tenon::Node& node) { return node.input(0).has_rank() && node.input(0).dim(-1) == 3; }

static void det(tenon::Call& call) {
  const float* matrices = call.in<float>(0);
  float* y = call.out<float>(0);
  tenon::parallel_for(call.output(0).count(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* m = matrices + 9 * i;
      y[i] =
          m[0] * (m[4] * m[8] - m[5] * m[7]) - m[1] * (m[3] * m[8] - m[5] * m[6]) + m[2] * (m[3] * m[7] - m[4] * m[6]);
    }
  });
}

TENON_OPS(pack) {
  pack.extend("", "Det", tenon::onnx_opset).example("[5, 3, 3]").kernel<float>(det, tenon::only_if(is_3_by_3));
}
