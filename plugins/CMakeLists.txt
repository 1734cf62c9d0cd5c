add_subdirectory(common)

# Builds the sources under the current folder into tenon_<folder>.so. Arguments are further libraries to link.
function(first_party_pack)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  tenon_add_pack(tenon_${name} NAME ${name} NEEDS_MINOR 1 SOURCES ${sources})
  target_link_libraries(tenon_${name} PRIVATE tenon_common ${ARGN})
  set_target_properties(tenon_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/tenon/plugins)
  compile_by_folder(tenon_${name})
  add_dependencies(tenon_runtime tenon_${name})
endfunction()

file(GLOB packs CONFIGURE_DEPENDS */CMakeLists.txt)
list(FILTER packs EXCLUDE REGEX "/common/CMakeLists.txt$")
foreach(pack ${packs})
  cmake_path(GET pack PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
