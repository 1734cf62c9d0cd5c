cmake_minimum_required(VERSION 3.21)
project(RunModel LANGUAGES CXX)

find_package(Tenon REQUIRED)
add_executable(run_model run_model.cpp)
target_link_libraries(run_model PRIVATE Tenon::tenon Tenon::frontend)
