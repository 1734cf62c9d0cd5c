cmake_minimum_required(VERSION 3.21)
project(small_det VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
tenon_add_pack(small_det SOURCES small_det.cpp)
