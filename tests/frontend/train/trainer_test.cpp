#include "tenon/trainer.hpp"

#include <gtest/gtest.h>

namespace tenon {
namespace {

TEST(Trainer, FitsALineToArraysInMemory) {
  const Model model = Model::from_text(R"(<ir_version: 8, opset_import: ["" : 17]>
      line (float[N, 1] x, float[1, 1] slope, float[1] offset) => (float[N, 1] y) { y = Gemm (x, slope, offset) })");
  const Setting zero = Setting::map({{"type", "constant"}, {"value", 0}});
  const SessionFile settings(Setting::map(
      {{"data", Setting::map({{"batch_size", 2}})},
       {"train", Setting::map({{"loss", Setting::map({{"type", "mse"}, {"output", "y"}, {"target", "truth"}})},
                               {"optimizer", Setting::map({{"type", "sgd"}, {"lr", 0.1}})},
                               {"init", Setting::map({{"slope", zero}, {"offset", zero}})},
                               {"epochs", 100}})}}));
  const Tensors samples = {{"x", Tensor({4, 1}, std::vector<float>{-1, 0, 1, 2})},
                           {"truth", Tensor({4, 1}, std::vector<float>{-1, 1, 3, 5})}};
  TrainingSession session(model, settings.options, settings.training);
  EXPECT_DOUBLE_EQ(evaluate(session, settings, samples).at("val_loss"), (1 + 1 + 9 + 25) / 4.0);

  int records = 0;
  const FitOptions options{.train = samples, .show_progress = false, .on_record = [&](const auto&) { ++records; }};
  EXPECT_EQ(fit(session, settings, options), FitEnd::finished);
  EXPECT_EQ(records, 200);
  EXPECT_NEAR(session.weights().at("slope").data<float>()[0], 2, 1e-5);
  EXPECT_NEAR(session.weights().at("offset").data<float>()[0], 1, 1e-5);
}

TEST(Trainer, NamesAMisspeltSettingByItsPath) {
  try {
    const SessionFile settings(Setting::map({{"train", Setting::map({{"epoch", 3}})}}));
    FAIL();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "train.epoch: unknown key 'epoch'; did you mean 'epochs'?");
  }
}

}  // namespace
}  // namespace tenon
