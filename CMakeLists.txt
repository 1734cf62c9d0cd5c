cmake_minimum_required(VERSION 3.21)
project(Tenon VERSION 0.1.0 LANGUAGES C CXX)

option(TENON_TESTS "Build the tests" OFF)
option(TENON_PYTHON "Build the Python module" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 reports overlapping copies in correct uses of std::string's operator+.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

# The build folder is laid out as an installation is, and can be copied elsewhere.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# With CMAKE_UNITY_BUILD, a target's files in one folder are compiled as one, which halves a fresh build; so their
# private names must differ. A file of vector kernels includes itself once per instruction set, and stays alone.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    file(STRINGS ${source} vector_code REGEX "define HWY_TARGET_INCLUDE")
    if(vector_code)
      set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS ${TENON_VECTOR_OPTIONS})
    else()
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# The command with its packs.
add_custom_target(tenon_runtime)
add_dependencies(tenon_runtime tenon_cli)

add_subdirectory(sdk)
add_subdirectory(core)
add_subdirectory(plugins)
add_subdirectory(frontend)
include(cmake/Install.cmake)
include(cmake/Debian.cmake)

if(TENON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
