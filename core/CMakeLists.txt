find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Onnx.cmake)
find_package(spdlog REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# Session files belong to the frontend, but a program that reads one has to link only Tenon::tenon.
file(GLOB sources CONFIGURE_DEPENDS */*.cpp ${PROJECT_SOURCE_DIR}/frontend/settings/*.cpp)
add_library(tenon_core SHARED ${sources})
compile_by_folder(tenon_core)
add_library(Tenon::tenon ALIAS tenon_core)
set_target_properties(tenon_core PROPERTIES OUTPUT_NAME tenon EXPORT_NAME tenon)
target_compile_features(tenon_core PUBLIC cxx_std_20)
target_compile_definitions(tenon_core PRIVATE BOOST_DLL_USE_STD_FS)
target_compile_options(tenon_core PRIVATE -fno-semantic-interposition)
target_link_options(tenon_core PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,defs)
target_include_directories(tenon_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/frontend/include>
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(tenon_core PUBLIC Tenon::sdk
                      PRIVATE Boost::headers Threads::Threads ONNX::onnx spdlog::spdlog yaml-cpp PkgConfig::xxhash
                              ${CMAKE_DL_LIBS})
