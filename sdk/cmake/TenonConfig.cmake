# The targets take the prefix from this folder, which may have been reached through a link, as /lib is to /usr/lib.
get_filename_component(_tenon_folder "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
include("${_tenon_folder}/TenonTargets.cmake")
include("${_tenon_folder}/TenonPack.cmake")
unset(_tenon_folder)
