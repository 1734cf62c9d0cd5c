cmake_minimum_required(VERSION 3.21)
project(acme VERSION 1.0.0 LANGUAGES CXX)

find_package(Tenon REQUIRED)
tenon_add_pack(acme SOURCES cube.cpp)
