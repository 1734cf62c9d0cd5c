// What only the C++ interface has. builder/test_builder.py covers the rest through Python.
#include <gmock/gmock.h>

#include "tenon/tenon.hpp"

namespace tenon {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Builder, TakesAttributesAndConstantsAsLiterals) {
  Builder b;
  const std::string x = b.input("x", DType::float32, {"rows", 2, {}});
  const std::string moved = b.op("Transpose", {b.op("Squeeze", {x, Ints{2}})}, {{"perm", {1, 0}}});
  const std::string scaled = b.op("Scale", {b.op("Add", {moved, 0.5})}, {{"scale", 2}});
  const std::string y = b.op("Cast", {b.op("Clip", {scaled, "", 8})}, {{"to", DType::int32}});
  b.output(y);
  EXPECT_EQ(text(b.info(y).type), "int32[2, ?]");
  EXPECT_THAT(b.info(y).symbols, ElementsAre("", "rows"));
  const Tensor data({2, 2, 1}, std::vector<float>{1, 2, 3, 4});
  EXPECT_THAT(InferenceSession(b.model()).run({{x, data}}).at(y).to_vector<int>(), ElementsAre(3, 7, 5, 8));
}

TEST(Builder, NamesTheCallersLine) {
  Builder b;
  const std::string x = b.input("x", DType::float32, {2, 3});
  const std::string line = text("builder_test.cpp:", __LINE__ + 1, ":");
  const auto multiply = [&] { b.op("MatMul", {x, x}); };
  EXPECT_THAT(multiply, ThrowsMessage<Error>(AllOf(HasSubstr(line), HasSubstr("MatMul"), HasSubstr("[2, 3]"))));
}

TEST(Builder, EndsAScopeWithItsGuard) {
  Builder b;
  const std::string x = b.input("x", DType::float32, {2});
  std::string inside;
  {
    const auto name = b.name_scope("layer");
    const auto stage = b.annotations({{"pipeline_stage", 1}});
    inside = b.op("Relu", {x});
  }
  const std::string outside = b.op("Relu", {x});
  EXPECT_EQ(inside, "layer/Relu:0");
  EXPECT_EQ(std::get<int64_t>(b.attribute(inside, "__pipeline_stage").value), 1);
  EXPECT_EQ(outside, "Relu:0");
  EXPECT_THAT(b.attribute_names(outside), ElementsAre());
}

TEST(Builder, LeavesAModelAloneOnceItIsTaken) {
  Builder b;
  const Tensor data({1}, std::vector<float>{3});
  const std::string y = b.op("Scale", {b.weight("w", data)}, {{"scale", 2.0}});
  b.output(y);
  const Model before = b.model();
  data.data<float>()[0] = 0;
  b.set_attribute(y, {"scale", 5.0});
  EXPECT_THAT(InferenceSession(before).run(Tensors()).at(y).to_vector<float>(), ElementsAre(6));
  EXPECT_THAT(InferenceSession(b.model()).run(Tensors()).at(y).to_vector<float>(), ElementsAre(15));
}

}  // namespace
}  // namespace tenon
