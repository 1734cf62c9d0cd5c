# NVIDIA's libraries under their own names, in build/tests/cuda. They do arithmetic, and switch stacks by longjmp.
add_compile_options(-O2 -U_FORTIFY_SOURCE)
include_directories(SYSTEM ${CUDA_HEADERS} ${CUDNN_HEADERS} ${NCCL_HEADERS})
include_directories(${PROJECT_SOURCE_DIR})
set(folder ${PROJECT_BINARY_DIR}/tests/cuda)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${folder})

function(stand_in name version)
  add_library(stand_in_${name} SHARED ${ARGN})
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version} UNITY_BUILD ON)
  target_link_libraries(stand_in_${name} PRIVATE ${CMAKE_DL_LIBS})
endfunction()

function(read_version variable header macro)
  file(STRINGS ${header} line REGEX "^#define ${macro} ")
  string(REGEX MATCH "[0-9]+" number "${line}")
  set(${variable} ${number} PARENT_SCOPE)
endfunction()

read_version(cublas_major ${CUDA_HEADERS}/cublas_api.h CUBLAS_VER_MAJOR)
read_version(cudnn_major ${CUDNN_HEADERS}/cudnn_version.h CUDNN_MAJOR)

# These four share the GPUs' memory and streams, and so are one library.
stand_in(cuda 1 driver.cpp grid.cpp cublas.cpp cudnn.cpp nccl.cpp)
file(MAKE_DIRECTORY ${folder})
foreach(name libcublas.so.${cublas_major} libcudnn.so.${cudnn_major} libnccl.so.2)
  file(CREATE_LINK libcuda.so.1 ${folder}/${name} SYMBOLIC)
endforeach()

stand_in(nvrtc ${cublas_major} nvrtc.cpp)
target_compile_definitions(stand_in_nvrtc PRIVATE COMPILER="${CMAKE_CXX_COMPILER}" ROOT="${PROJECT_SOURCE_DIR}")
# The images that stand-in keeps were made with the prelude as it was.
set_property(TARGET stand_in_nvrtc PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/prelude.h
                                                         ${CMAKE_CURRENT_SOURCE_DIR}/entry.hpp)
add_custom_command(TARGET stand_in_nvrtc POST_BUILD COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}/cache)

file(CONFIGURE OUTPUT builtins.c CONTENT "int builtins;\n")
stand_in(nvrtc-builtins 0.0 ${CMAKE_CURRENT_BINARY_DIR}/builtins.c)
