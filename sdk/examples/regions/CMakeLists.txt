cmake_minimum_required(VERSION 3.21)
project(onednn VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
find_package(OpenMP REQUIRED)
find_library(dnnl dnnl REQUIRED)  # Debian's libdnnl-dev
tenon_add_pack(onednn NEEDS_MINOR 1 SOURCES compile.cpp run.cpp)
target_link_libraries(onednn PRIVATE ${dnnl} OpenMP::OpenMP_CXX)
