find_package(CLI11 2.1 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tenon_cli ${sources})
compile_by_folder(tenon_cli)
set_target_properties(tenon_cli PROPERTIES OUTPUT_NAME tenon EXPORT_NAME cli)
target_compile_definitions(tenon_cli PRIVATE TENON_VERSION="${PROJECT_VERSION}")
target_link_libraries(tenon_cli PRIVATE tenon_frontend CLI11::CLI11)
