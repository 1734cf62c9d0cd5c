# Builds the package into build/python/tenon, for the python3 on the path.
set(Python_FIND_STRATEGY LOCATION)
set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/tenon)
nanobind_add_module(tenon_python NB_SUPPRESS_WARNINGS arrays.cpp builder.cpp fit.cpp module.cpp ops.cpp text.cpp
                    training.cpp)
target_link_libraries(tenon_python PRIVATE tenon_frontend Python::NumPy)
target_compile_definitions(tenon_python PRIVATE TENON_VERSION="${PROJECT_VERSION}")
set_target_properties(tenon_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})

add_custom_target(tenon_python_sources
                  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/tenon ${package})
add_dependencies(tenon_python tenon_python_sources)
