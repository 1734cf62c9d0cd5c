# `cmake --install`, and the CMake package that both an installation and the build folder offer.
#
# The library's folder is `lib` under every prefix: the packs and the prefix are found from where libtenon.so lies.

# Libraries are found relative to the binary, by the same path in the build folder. A path that CMake has to change on
# installing is padded with empty entries, which make the dynamic loader search the current folder.
function(set_library_path path)
  set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH "${path}" INSTALL_RPATH_USE_LINK_PATH ON
                        BUILD_WITH_INSTALL_RPATH ON)
endfunction()

get_target_property(packs tenon_runtime MANUALLY_ADDED_DEPENDENCIES)
list(REMOVE_ITEM packs tenon_cli)
set_library_path("" tenon_core ${packs})
set_library_path("$ORIGIN" tenon_frontend tenon_c)
set_library_path("$ORIGIN/../lib" tenon_cli)

install(TARGETS tenon_sdk tenon_core tenon_frontend tenon_c tenon_cli EXPORT TenonTargets
        RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
install(TARGETS ${packs} DESTINATION lib/tenon/plugins)
install(DIRECTORY sdk/include/ core/include/ frontend/include/ DESTINATION include)
install(DIRECTORY configs examples DESTINATION share/tenon PATTERN __pycache__ EXCLUDE)

# In a wheel, the package's folder is the prefix.
if(SKBUILD)
  set_library_path("$ORIGIN/lib" tenon_python)
  install(TARGETS tenon_python DESTINATION .)
endif()

set(package lib/cmake/Tenon)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/${package}/TenonConfigVersion.cmake
                                 COMPATIBILITY SameMinorVersion)
export(EXPORT TenonTargets NAMESPACE Tenon:: FILE ${PROJECT_BINARY_DIR}/${package}/TenonTargets.cmake)
install(EXPORT TenonTargets NAMESPACE Tenon:: DESTINATION ${package})
install(DIRECTORY sdk/cmake/ DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/${package}/TenonConfigVersion.cmake DESTINATION ${package})
