# The thread pool under ThreadSanitizer. Only its own sources are compiled again; they take the place of the core's.
add_library(watched_pool OBJECT ${PROJECT_SOURCE_DIR}/core/run/pool.cpp ${PROJECT_SOURCE_DIR}/core/run/threads.cpp)
set_target_properties(watched_pool PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(watched_pool PUBLIC -fsanitize=thread -g1)
target_link_options(watched_pool PUBLIC -fsanitize=thread)
target_link_libraries(watched_pool PUBLIC tenon_core)

add_executable(pool_races pool.cpp)
target_link_libraries(pool_races PRIVATE watched_pool GTest::gtest_main)

# GCC 12's sanitizer cannot start on a kernel that scatters addresses widely. A container may forbid turning that off.
set(unscattered setarch --addr-no-randomize)
execute_process(COMMAND ${unscattered} true RESULT_VARIABLE is_refused ERROR_QUIET)
if(is_refused)
  set(unscattered "")
endif()
add_test(NAME races.pool COMMAND ${unscattered} $<TARGET_FILE:pool_races>)
