#include <gmock/gmock.h>

#include <thread>

#include "tenon/tenon.hpp"

namespace tenon {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;
using testing::ThrowsMessage;

const char* const linear = R"(
  <ir_version: 8, opset_import: ["": 18]>
  linear (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1.0, 2.0}> { y = MatMul(x, w) })";

Tensor rows(const std::vector<float>& items) { return {{std::ssize(items) / 2, 2}, items}; }

TEST(InferenceSession, StaysUsableAfterAnError) {
  const InferenceSession session(Model::from_text(linear));
  EXPECT_THAT(
      [&] {
        session.run({{"x", Tensor::filled(DType::float32, {1, 3}, 0)}});
      },
      ThrowsMessage<Error>(HasSubstr("'x' is float32[1, 3]")));
  EXPECT_THAT(session.run({{"x", rows({3, 4})}}).at("y").to_vector<float>(), ElementsAre(11));
}

TEST(InferenceSession, ServesManyThreadsWithChangingShapes) {
  const InferenceSession session(Model::from_text(linear));
  std::vector<std::jthread> callers;
  for (int caller = 1; caller <= 4; ++caller) {
    callers.emplace_back([&session, caller] {
      for (int64_t call = 0; call < 300; ++call) {
        const int64_t batch = 1 + call * caller % 50;
        const Tensors outputs = session.run({{"x", Tensor::filled(DType::float32, {batch, 2}, caller)}});
        ASSERT_EQ(outputs.at("y").to_vector<float>(), std::vector<float>(batch, 3.0F * caller));
      }
    });
  }
}

TEST(TrainingSession, TakesAStepOfGradientDescent) {
  TrainingSession trainer(Model::from_text(linear), {},
                          {.loss = Setting::map({{"type", "mse"}, {"output", "y"}, {"target", "truth"}}),
                           .optimizer = Setting::map({{"type", "sgd"}, {"lr", 0.01}})});
  const auto batch = [](float truth) {
    return Tensors{{"x", rows({3, 4})}, {"truth", Tensor({1, 1}, std::vector{truth})}};
  };
  EXPECT_THAT([&] { trainer.step(batch(NAN)); }, ThrowsMessage<Error>(HasSubstr("NaN")));
  // y = 11, so the loss is (11 - 9)^2, and its gradient 2 * 2 * x.
  EXPECT_EQ(trainer.step(batch(9)), 4);
  EXPECT_THAT(trainer.weights().at("w").to_vector<float>(), ElementsAre(FloatEq(0.88F), FloatEq(1.84F)));
}

}  // namespace
}  // namespace tenon
