// The proof that every plan in the tests passes must itself refuse plans that are wrong.
#include "core/run/aliasing.hpp"

#include <gtest/gtest.h>

namespace tenon {
namespace {

Extent at(uintptr_t begin, uintptr_t end) { return {nullptr, begin, end}; }

TEST(Aliasing, AnOutputTakesOnlyWhatItMayAndNothingReadsLater) {
  const std::vector extents = {at(0, 8), at(8, 16), at(8, 16), at(16, 24)};
  const Access make{"make", {0}, {1}};
  const Access in_place{.label = "in place", .inputs = {1}, .outputs = {2}, .overwrites = {{0, 0}}};
  EXPECT_NO_THROW(prove_aliasing(extents, {make, in_place}, {0}, {0, 2}));
  EXPECT_THROW(prove_aliasing(extents, {make, {"not allowed", {1}, {2}}}, {0}, {0, 2}), Error);
  EXPECT_THROW(prove_aliasing(extents, {make, in_place, {"late reader", {1}, {3}}}, {0}, {0, 3}), Error);
  EXPECT_THROW(prove_aliasing(extents, {in_place}, {1}, {1, 2}), Error);
}

TEST(Aliasing, AViewKeepsItsSourceAlive) {
  const std::vector extents = {at(0, 8), at(8, 16), at(0, 4), at(0, 8)};
  const Access view{.label = "late view", .inputs = {0}, .outputs = {2}, .views = {{0, 0}}};
  EXPECT_NO_THROW(prove_aliasing(extents, {view, {"other", {}, {1}}}, {0}, {2}));
  EXPECT_THROW(prove_aliasing(extents, {view, {"other", {}, {3}}}, {0}, {2}), Error);
}

TEST(Aliasing, AWholeIsNotOverwrittenWhileItsPartIsRead) {
  const std::vector extents = {at(0, 8), at(64, 72), at(64, 80), at(64, 80)};
  const Access make{"make", {0}, {1}};
  const Access join{.label = "join", .inputs = {1, 0}, .outputs = {2}, .embeddings = {{0, 0, 0}, {0, 1, 8}}};
  const auto subtract = [](int other) {
    return Access{.label = "subtract", .inputs = {2, other}, .outputs = {3}, .overwrites = {{0, 0}}};
  };
  EXPECT_NO_THROW(prove_aliasing(extents, {make, join, subtract(0)}, {0}, {0, 3}));
  EXPECT_THROW(prove_aliasing(extents, {make, join, subtract(1)}, {0}, {0, 3}), Error);
}

}  // namespace
}  // namespace tenon
