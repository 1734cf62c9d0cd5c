find_package(Boost 1.74 REQUIRED)
find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(ONNX REQUIRED)
find_package(spdlog REQUIRED)
find_package(yaml-cpp REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_library(tenon_core SHARED ${sources})
add_library(Tenon::tenon ALIAS tenon_core)
set_target_properties(tenon_core PROPERTIES OUTPUT_NAME tenon EXPORT_NAME tenon)
target_compile_features(tenon_core PUBLIC cxx_std_20)
target_compile_definitions(tenon_core PRIVATE BOOST_DLL_USE_STD_FS)
target_compile_options(tenon_core PRIVATE -fno-semantic-interposition)
target_link_options(tenon_core PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,defs)
target_include_directories(tenon_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(tenon_core PUBLIC Tenon::sdk
                      PRIVATE Boost::headers Threads::Threads onnx spdlog::spdlog yaml-cpp ${CMAKE_DL_LIBS})

# The builder does no arithmetic, so a quick build is worth more than the optimizer.
file(GLOB builder_sources builder/*.cpp)
set_source_files_properties(${builder_sources} PROPERTIES COMPILE_OPTIONS -O0)
