cmake_minimum_required(VERSION 3.21)
project(lion VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
tenon_add_pack(lion SOURCES lion.cpp)
