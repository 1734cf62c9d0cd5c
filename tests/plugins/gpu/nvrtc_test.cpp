// NVRTC needs no GPU, so every kernel is compiled for CUDA wherever the toolkit is.
#include <gtest/gtest.h>

#include <filesystem>
#include <set>
#include <utility>

#include "plugins/gpu/cuda/compiler.hpp"
#include "plugins/gpu/programs.hpp"

namespace tenon::gpu {
namespace {

constexpr int hopper = 90;

std::string source_of(std::string_view file, DType type = DType::float32) {
  return program_source(file, type, Dialect::cuda);
}

TEST(Nvrtc, CompilesEveryKernelForEveryType) {
  const std::set<std::string_view> with_integers = {"elementwise.cl", "indexing.cl", "reduce.cl"};
  const std::set<std::string_view> only_real = {"chain", "dropout"};
  ASSERT_FALSE(kernel_sources().empty());
  for (const DType type : {DType::float32, DType::float64, DType::int64}) {
    std::string_view file;
    std::string image;
    for (const KernelSource& kernel : kernel_sources()) {
      if (type == DType::int64 && (!with_integers.contains(kernel.file) || only_real.contains(kernel.name))) continue;
      if (std::exchange(file, kernel.file) != kernel.file) image = compile_for_cuda(source_of(file, type), hopper);
      EXPECT_NE(image.find(".text." + kernel.name + '\0'), std::string::npos) << kernel.name << " in " << to_text(type);
    }
  }
}

TEST(Nvrtc, LeavesPtxForANewerGpu) {
  EXPECT_NE(compile_for_cuda(source_of("product.cl"), 990).find(".entry product("), std::string::npos);
}

TEST(Nvrtc, ReportsTheCompilersMessage) {
  try {
    compile_for_cuda("void f() { misspelt(); }", hopper);
    FAIL() << "it compiled";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("misspelt"), std::string::npos);
  }
}

TEST(Nvrtc, KeepsImagesOnDiskAndReplacesDamagedOnes) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::path(testing::TempDir()) / text("tenon-cache-", getpid());
  setenv("XDG_CACHE_HOME", folder.c_str(), 1);
  const std::string image = cached_for_cuda(source_of("product.cl"), hopper);
  const fs::path file = *fs::directory_iterator(folder / "tenon/cuda");
  const auto size = fs::file_size(file);

  const fs::file_time_type long_ago = fs::last_write_time(file) - std::chrono::hours(1);
  fs::last_write_time(file, long_ago);
  EXPECT_EQ(cached_for_cuda(source_of("product.cl"), hopper), image);
  EXPECT_EQ(fs::last_write_time(file), long_ago);

  fs::resize_file(file, size / 2);
  EXPECT_EQ(cached_for_cuda(source_of("product.cl"), hopper), image);
  EXPECT_EQ(fs::file_size(file), size);
  fs::remove_all(folder);
}

}  // namespace
}  // namespace tenon::gpu
