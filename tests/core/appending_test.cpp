#include <gtest/gtest.h>

#include "core/session/inference.hpp"

namespace tenon {
namespace {

TEST(Appending, IsInPlaceAgainAfterTheBufferHasMoved) {
  const Model model = Model::from_text(R"(<ir_version: 8, opset_import: ["": 17]>
      g (float[N, 4] x, float[P, 4] h) => (float[Q, 4] next) { next = Concat <axis = 0> (h, x) })");
  Inference inference(model, {}, {});
  const std::shared_ptr<const Program> program = inference.appending(inference.carried(Setting::map({{"h", "next"}})));
  const Tensor row = Tensor::filled(DType::float32, {1, 4}, 1);
  Tensor buffer(DType::float32, {0, 4});
  int moves = 0;
  for (int64_t length = 0; length < 200; ++length) {
    const Tensor past = Tensor::of_type(DType::float32, {length, 4});
    const Tensor grown = inference.run(*program, std::vector<const Tensor*>{&row, &past, &buffer})[0];
    const bool was_full = length == buffer.shape()[0];
    EXPECT_EQ(grown.raw() != buffer.raw(), was_full) << "at the length " << length;
    moves += was_full ? 1 : 0;
    buffer = grown;
  }
  EXPECT_EQ(moves, 4);
}

}  // namespace
}  // namespace tenon
