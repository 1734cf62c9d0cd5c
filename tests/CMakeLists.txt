find_package(GTest REQUIRED)
include(GoogleTest)

# Tests do little work, so a quick build is worth more than the optimizer.
string(REPLACE "-O2" "-O0" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/plugins/gpu/")
add_executable(tenon_tests ${sources})
# GoogleTest's headers take longer than the tests, so all files are compiled as one; their private names must differ.
set_target_properties(tenon_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD OFF)
target_link_libraries(tenon_tests PRIVATE tenon_frontend tenon_c GTest::gmock GTest::gtest_main)
add_dependencies(tenon_tests tenon_runtime)
gtest_discover_tests(tenon_tests DISCOVERY_MODE PRE_TEST)

if(TARGET tenon_gpu_nvrtc)
  target_sources(tenon_tests PRIVATE plugins/gpu/nvrtc_test.cpp)
  target_link_libraries(tenon_tests PRIVATE tenon_gpu_nvrtc tenon_gpu_programs)
endif()

# Each file in packs/ is a pack of its own, in a folder of its own: build/tests/packs/<name>/<name>.so.
file(GLOB packs CONFIGURE_DEPENDS packs/*.cpp packs/*.c)
foreach(source ${packs})
  cmake_path(GET source STEM name)
  tenon_add_pack(test_pack_${name} NAME ${name} SOURCES ${source})
  set_target_properties(test_pack_${name} PROPERTIES OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/packs/${name})
endforeach()
target_compile_options(test_pack_scan PRIVATE -O2)  # the checker runs it thousands of times

# core/builder/test_examples.py runs it.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/builder examples/builder)

if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  # Every test spends time in the core, so there the optimizer pays.
  target_compile_options(tenon_core PRIVATE -O1 -fsanitize=alignment)
  add_subdirectory(fuzz)
else()
  add_subdirectory(races)
  if(TARGET tenon_cuda AND CUDNN_HEADERS AND NCCL_HEADERS)
    add_subdirectory(gpu/stand_in)
  endif()
endif()
