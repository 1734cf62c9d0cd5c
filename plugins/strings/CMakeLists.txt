find_package(PkgConfig REQUIRED)
pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET re2 libutf8proc)
first_party_pack(PkgConfig::text_libraries)
