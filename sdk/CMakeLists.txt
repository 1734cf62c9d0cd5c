add_library(tenon_sdk INTERFACE)
add_library(Tenon::sdk ALIAS tenon_sdk)
set_target_properties(tenon_sdk PROPERTIES EXPORT_NAME sdk)
target_compile_features(tenon_sdk INTERFACE cxx_std_17)
target_include_directories(tenon_sdk INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:include>)
include(cmake/TenonPack.cmake)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/cmake/Tenon)
file(GLOB helpers cmake/*)
foreach(helper ${helpers})
  configure_file(${helper} ${PROJECT_BINARY_DIR}/lib/cmake/Tenon/ COPYONLY)
endforeach()
