# libtenon_c.so, which exports only the functions of tenon/c_api.h.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(tenon_c SHARED ${sources})
compile_by_folder(tenon_c)
add_library(Tenon::c ALIAS tenon_c)
set_target_properties(tenon_c PROPERTIES EXPORT_NAME c)
target_compile_definitions(tenon_c PRIVATE TENON_VERSION="${PROJECT_VERSION}")
target_include_directories(tenon_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/frontend/include>
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/sdk/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(tenon_c PRIVATE tenon_frontend)
target_link_options(tenon_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,defs)

configure_file(tenon.pc.in tenon.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tenon.pc DESTINATION lib/pkgconfig)
