#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "core/run/arena.hpp"
#include "tenon/sdk/walk.hpp"
#include "tenon/tensor.hpp"

namespace tenon {
namespace {

TEST(Tensor, RefusesShapesThatCannotExist) {
  EXPECT_THROW(Tensor(DType::float32, {2, -1}), Error);
  EXPECT_THROW(Tensor(DType::float32, {int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(Tensor(DType::float32, {0, int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(Tensor(DType::float32, {int64_t{1} << 45}), Error);
  EXPECT_EQ(Tensor(DType::float32, {3, 0}).count(), 0);
}

TEST(Tensor, ConvertsIntegersOnlyIfEveryValueFits) {
  const Tensor labels({3}, Ints{0, 200, 255});
  EXPECT_EQ(labels.converted(DType::uint8).to_vector<int64_t>(), (Ints{0, 200, 255}));
  EXPECT_THROW(labels.converted(DType::int8), Error);
  EXPECT_THROW(Tensor({1}, Ints{-1}).converted(DType::uint64), Error);
  EXPECT_THROW(Tensor({1}, std::vector{1.0F}).converted(DType::int64), Error);
}

TEST(Tensor, KeepsItsOwnStrings) {
  const Tensor tail = Tensor({3}, std::vector<std::string>{"a", std::string(50, 'b'), ""}).view(DType::string, {2}, 8);
  EXPECT_EQ(tail.owned().raw(), tail.raw());
  EXPECT_EQ(tail.clone().strings().size(), 2);
  EXPECT_EQ(tail.strings()[0], std::string(50, 'b'));

  std::string chars = "borrowed";
  const TenonString record{chars.data(), chars.size()};
  const Tensor borrowing(DType::string, {2});
  *reinterpret_cast<const TenonString**>(borrowing.raw()) = &record;
  const Tensor kept = borrowing.owned();
  chars[0] = 'x';
  EXPECT_EQ(kept.strings(), (std::vector<std::string_view>{"borrowed", ""}));
}

TEST(Float16, HasTheValueThatItsBitsDefine) {
  for (uint32_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = static_cast<int>(bits >> 10);
    const double fraction = (bits & 0x3FF) / 1024.0;
    const auto value =
        static_cast<float>(exponent == 0 ? std::ldexp(fraction, -14) : std::ldexp(1 + fraction, exponent - 15));
    const Float16 half(value);
    ASSERT_EQ(half.bits, bits);
    ASSERT_EQ(static_cast<float>(half), value);
    const float tie = value + std::ldexp(1.0F, std::max(exponent, 1) - 26);
    ASSERT_EQ(Float16(tie).bits, bits + bits % 2) << "a tie goes to the even neighbour";
  }
}

TEST(Walk, VisitsThePositionsOfNestedLoops) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const auto size = [&] { return static_cast<int64_t>(1 + random() % 4); };
    const Shape shape = {size(), size(), size()};
    Strides strides = row_major(shape);
    if (trial % 2 == 0) strides[trial % 3] = static_cast<int64_t>(random() % 5);
    Ints expected;
    for (int64_t i = 0; i < shape[0]; ++i) {
      for (int64_t j = 0; j < shape[1]; ++j) {
        for (int64_t k = 0; k < shape[2]; ++k) expected.push_back(i * strides[0] + j * strides[1] + k * strides[2]);
      }
    }
    const Walk<1> walk(shape, {strides});
    const auto split = static_cast<int64_t>(random() % (expected.size() + 1));
    Ints found;
    const auto visit = [&](const Walk<1>::Offsets& at, int64_t length) {
      for (int64_t i = 0; i < length; ++i) found.push_back(at[0] + i * walk.inner_stride(0));
    };
    walk.runs(0, split, visit);
    walk.runs(split, walk.count(), visit);
    ASSERT_EQ(found, expected) << to_text(shape) << to_text(strides);
  }
}

TEST(Arena, KeepsLiveBuffersApartAndReusesDeadOnes) {
  std::mt19937 random(2);
  std::vector<Reservation> buffers;
  size_t total = 0;
  for (int step = 0; step < 500; ++step) {
    total += buffers.emplace_back(Reservation{random() % 5000, step, step + static_cast<int>(random() % 10)}).bytes;
  }
  std::vector<Reservation*> pointers;
  for (Reservation& buffer : buffers) pointers.push_back(&buffer);
  ArenaLayout layout;
  layout.place(pointers);
  const size_t bytes = layout.bytes();
  EXPECT_LT(bytes, total / 10);
  for (const Reservation& a : buffers) {
    ASSERT_LE(a.offset + a.bytes, bytes);
    for (const Reservation& b : buffers) {
      const bool coexist = &a < &b && a.first_step <= b.last_step && b.first_step <= a.last_step;
      ASSERT_FALSE(coexist && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes);
    }
  }
}

}  // namespace
}  // namespace tenon
