find_package(CLI11 2.1 REQUIRED)

# The templates become the list of {folder, name, text} that pack_tools.cpp includes.
file(GLOB templates CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/sdk/templates/*/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${templates})
foreach(path ${templates})
  string(REGEX REPLACE ".*/([^/]+)/([^/]+)$" "\"\\1\", \"\\2\"" names ${path})
  file(READ ${path} content)
  string(APPEND entries "{${names}, R\"source(${content})source\"},\n")
endforeach()
file(CONFIGURE OUTPUT template_files.inc CONTENT "@entries@" @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/frontend/check/*.cpp)
add_executable(tenon_cli ${sources})
compile_by_folder(tenon_cli)
set_target_properties(tenon_cli PROPERTIES OUTPUT_NAME tenon EXPORT_NAME cli)
target_compile_definitions(tenon_cli PRIVATE TENON_VERSION="${PROJECT_VERSION}")
target_include_directories(tenon_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tenon_cli PRIVATE tenon_frontend CLI11::CLI11)
