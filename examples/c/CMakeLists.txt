cmake_minimum_required(VERSION 3.21)
project(Train LANGUAGES C)

find_package(Tenon REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE Tenon::c)
