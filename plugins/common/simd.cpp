#include "plugins/common/simd.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

// Asks the compiler rather than Highway's library, so that packs need only Highway's headers.
SimdTarget best_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return SimdTarget::baseline;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? SimdTarget::avx512 : SimdTarget::avx2;
#else
  return SimdTarget::baseline;
#endif
}

SimdTarget best_allowed() {
  const char* variable = std::getenv("TENON_SIMD");
  const std::string_view name = variable != nullptr ? variable : "";
  if (name.empty() || name == "avx512") return SimdTarget::avx512;
  if (name == "avx2") return SimdTarget::avx2;
  require(name == "baseline", "TENON_SIMD is '", name, "', but avx512, avx2 or baseline is expected");
  return SimdTarget::baseline;
}

}  // namespace

SimdTarget simd_target() {
  static const SimdTarget chosen = std::min(best_supported(), best_allowed());
  return chosen;
}

}  // namespace tenon
