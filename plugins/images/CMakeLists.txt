# Only the codecs' headers are needed here. Each library is opened when a model first meets its format.
find_package(PkgConfig REQUIRED)
pkg_check_modules(codecs REQUIRED libturbojpeg libpng16 libtiff-4>=4.5 libwebp libopenjp2)
first_party_pack(${CMAKE_DL_LIBS})
target_include_directories(tenon_images SYSTEM PRIVATE ${codecs_INCLUDE_DIRS})
