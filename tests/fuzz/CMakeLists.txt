# Each target is built to bin/fuzz_<target>, and ctest has it replay findings/<target>.
include(${PROJECT_SOURCE_DIR}/cmake/Onnx.cmake)

# -fsanitize=fuzzer would link libstdc++ ahead of the sanitizer's shared runtime, which must come first.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR}.a
                OUTPUT_VARIABLE libfuzzer OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(fuzz_support OBJECT limits.cpp project.cpp)
target_link_libraries(fuzz_support PUBLIC tenon_frontend)
# libFuzzer wants some counters, also in the build that only replays.
target_compile_options(fuzz_support PUBLIC -fsanitize-coverage=inline-8bit-counters,pc-table)

foreach(target arrays checkpoint model session table tokenizer)
  add_executable(fuzz_${target} ${target}.cpp)
  target_link_libraries(fuzz_${target} PRIVATE fuzz_support ${libfuzzer})
  add_dependencies(fuzz_${target} tenon_runtime)
  file(GLOB findings CONFIGURE_DEPENDS findings/${target}/*)
  add_test(NAME fuzz.${target} COMMAND fuzz_${target} -runs=1 -timeout=60 ${findings})
endforeach()

target_sources(fuzz_model PRIVATE model_mutator.cpp)
target_link_libraries(fuzz_model PRIVATE ONNX::onnx)
