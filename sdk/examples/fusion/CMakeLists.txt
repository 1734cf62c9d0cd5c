cmake_minimum_required(VERSION 3.21)
project(squared_difference VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
tenon_add_pack(squared_difference SOURCES squared_difference.cpp)
