find_package(hwy REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tenon_common STATIC ${sources})
compile_by_folder(tenon_common)
target_include_directories(tenon_common PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tenon_common PUBLIC Tenon::sdk hwy::hwy)
target_link_options(tenon_common INTERFACE LINKER:--as-needed)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # Every such processor has NEON. The kernels keep vectors in arrays, which SVE's types do not allow.
  target_compile_definitions(tenon_common PUBLIC HWY_COMPILE_ONLY_STATIC
                             "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
else()
  # Each vector kernel is compiled for AVX-512, AVX2 and the baseline. More targets would only slow the build.
  # The baseline is scalar: in Highway's emulated vectors, x / 0 is 0.
  target_compile_definitions(tenon_common PUBLIC "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SCALAR)"
                             HWY_BROKEN_EMU128=1)
endif()
# Lets the compiler vectorize plain loops, and fuse products into sums as the vector kernels do.
target_compile_options(tenon_common PUBLIC -fno-math-errno -ffp-contract=fast -ftree-vectorize)
set_target_properties(tenon_common PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
