cmake_minimum_required(VERSION 3.21)
project(toy VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
tenon_add_pack(toy SOURCES toy.cpp)
