cmake_minimum_required(VERSION 3.21)
project(LstmClassifier LANGUAGES CXX)

if(NOT TARGET Tenon::tenon)
  find_package(Tenon REQUIRED)
endif()
add_executable(lstm_classifier lstm_classifier.cpp)
target_link_libraries(lstm_classifier PRIVATE Tenon::tenon)
