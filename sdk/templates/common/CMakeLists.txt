cmake_minimum_required(VERSION 3.21)
project(@name@ VERSION 0.1.0 LANGUAGES @language@)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The hint is the Tenon that made this project. CMAKE_PREFIX_PATH comes before it.
find_package(Tenon REQUIRED HINTS "@prefix@")

tenon_add_pack(pack NAME @name@ SOURCES @source@)
set_target_properties(pack PROPERTIES OUTPUT_NAME @name@)
install(TARGETS pack DESTINATION @package@)  # the Python package that pyproject.toml names

enable_testing()
add_test(NAME check COMMAND Tenon::cli pack check $<TARGET_FILE:pack>)
add_test(NAME values COMMAND Tenon::cli run ${PROJECT_SOURCE_DIR}/square.onnxtxt --plugins $<TARGET_FILE:pack>)
set_tests_properties(values PROPERTIES PASS_REGULAR_EXPRESSION "0\\.5, 2, 4\\.5")
