find_package(nlohmann_json 3.7 REQUIRED)
find_package(ZLIB REQUIRED)
# Debian 12's CMake package for libzip names programs that it does not install.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(unicode_libraries REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc)
find_library(LIBCSV csv REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG)
# Only the codecs' headers are needed here. Each library is opened when a table first needs it.
pkg_check_modules(table_codecs REQUIRED libturbojpeg libpng16 sndfile soxr)

# Little arithmetic happens here, so a quick build is worth more than the optimizer.
string(REPLACE "-O2" "-O1" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

file(GLOB sources CONFIGURE_DEPENDS data/*.cpp tables/*.cpp text/*.cpp train/*.cpp tuning/*.cpp)
add_library(tenon_frontend SHARED ${sources})
compile_by_folder(tenon_frontend)
add_library(Tenon::frontend ALIAS tenon_frontend)
set_target_properties(tenon_frontend PROPERTIES EXPORT_NAME frontend)
target_link_libraries(tenon_frontend PUBLIC tenon_core
                      PRIVATE nlohmann_json::nlohmann_json PkgConfig::libzip PkgConfig::unicode_libraries ZLIB::ZLIB
                              Boost::headers ${LIBCSV} ${CMAKE_DL_LIBS})
target_include_directories(tenon_frontend SYSTEM PRIVATE ${table_codecs_INCLUDE_DIRS})

target_compile_options(tenon_frontend PRIVATE -ftree-vectorize)  # for converting batches and resizing images

add_subdirectory(c)
add_subdirectory(cli)
if(TENON_PYTHON)
  set(CMAKE_UNITY_BUILD OFF)
  add_subdirectory(python)
endif()
