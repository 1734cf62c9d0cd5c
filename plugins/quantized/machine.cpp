#include "plugins/quantized/machine.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "plugins/common/simd.hpp"
#include "plugins/common/thread_work.hpp"
#include "tenon/sdk/shape.hpp"
#include "tenon/sdk/threads.hpp"

namespace tenon {
namespace {

/// Bytes are multiplied faster than floats.
constexpr int64_t min_thread_byte_work = 2 * min_thread_work;

bool supports_vnni() {
#ifdef __x86_64__
  if (simd_target() == SimdTarget::avx512) return __builtin_cpu_supports("avx512vnni");
  // Not every compiler has a name for AVX-VNNI, which is bit 4 of EAX in leaf 7.1.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return simd_target() == SimdTarget::avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & 16U) != 0;
#elif defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool allows_vnni() {
  const char* variable = std::getenv("TENON_VNNI");
  const std::string_view setting = variable != nullptr ? variable : "";
  require(setting.empty() || setting == "0" || setting == "1", "TENON_VNNI is '", setting, "', but 0 or 1 is expected");
  return setting != "0";
}

}  // namespace

bool has_vnni() {
  static const bool found = allows_vnni() && supports_vnni();
  return found;
}

void share_out(int64_t rows, int64_t panels, int64_t min_rows, int64_t work,
               const std::function<void(const Share&, int)>& f) {
  if (rows == 0 || panels == 0) return;
  const int64_t threads = std::clamp<int64_t>(work / min_thread_byte_work, 1, thread_count());
  if (threads == 1) return f({{0, rows}, {0, panels}}, 0);
  // Each band of rows has all the panels, and the threads take equal runs of these units.
  const int64_t bands = std::min(std::clamp(rows / min_rows, ceil_div(threads, panels), threads), rows);
  parallel_for(bands * panels, bands * panels / threads, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t band = begin / panels; band * panels < end; ++band) {
      const Span part{std::max<int64_t>(begin - band * panels, 0), std::min(end - band * panels, panels)};
      f({{rows * band / bands, rows * (band + 1) / bands}, part}, thread);
    }
  });
}

}  // namespace tenon
