# The target `package`, which makes a .deb of what `cmake --install` gives.
set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "runtime that runs and trains ONNX models")
set(CPACK_PACKAGE_DESCRIPTION "The tenon command, its packs of ops, the C and C++ libraries, and the SDK for writing packs.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_MAINTAINER "Tenon")
set(CPACK_DEBIAN_PACKAGE_SECTION science)

# Depends is read from the binaries.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# mpirun starts replicas, the examples read the data set, and ImageDecoder opens the codecs.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
    "openmpi-bin, dataset-fashion-mnist, libturbojpeg0, libpng16-16, libtiff6, libwebp7, libopenjp2-7, libsndfile1, libsoxr0")
# What builds a pack, and what the opencl device opens.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake, g++, ocl-icd-libopencl1, opencl-icd, libclblast1")

include(CPack)
