# tenon_add_pack(<target> SOURCES <file>... [NAME <name>] [VERSION <version>] [NEEDS_MINOR <number>])
#
# Builds <target>.so, a pack that exports only its entry point. Hidden visibility and the version script keep two
# packs from sharing the SDK's inline variables, and -z defs turns a missing symbol into a link error.
# NEEDS_MINOR is the oldest minor version of the pack interface on which it may load, by default 0.
function(tenon_add_pack target)
  cmake_parse_arguments(PARSE_ARGV 1 PACK "" "NAME;VERSION;NEEDS_MINOR" "SOURCES")
  if(NOT PACK_NAME)
    set(PACK_NAME ${target})
  endif()
  if(NOT PACK_VERSION)
    set(PACK_VERSION "${PROJECT_VERSION}")
  endif()
  add_library(${target} MODULE ${PACK_SOURCES})
  target_link_libraries(${target} PRIVATE Tenon::sdk)
  target_compile_definitions(${target} PRIVATE TENON_PACK_NAME="${PACK_NAME}" TENON_PACK_VERSION="${PACK_VERSION}")
  if(PACK_NEEDS_MINOR)
    target_compile_definitions(${target} PRIVATE TENON_PACK_NEEDS_MINOR=${PACK_NEEDS_MINOR})
  endif()
  target_link_options(${target} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/pack.map"
                      "LINKER:-z,defs")
  set_target_properties(${target} PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden
                        VISIBILITY_INLINES_HIDDEN ON)
endfunction()
