// Compiling programs with NVRTC, which needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "plugins/common/library.hpp"

namespace tenon::gpu {

/// One of the toolkit's libraries, from the loader's path or else from the toolkit's folder, in the first of these
/// versions that is there.
Library toolkit_library(const char* what, const std::string& name, const std::vector<std::string>& versions);

/// An image that the driver can load on a GPU of that compute capability, such as 90.
std::string compile_for_cuda(const std::string& source, int capability);

/// The same, from the folder $XDG_CACHE_HOME/tenon/cuda if it was compiled before.
std::string cached_for_cuda(const std::string& source, int capability);

}  // namespace tenon::gpu
