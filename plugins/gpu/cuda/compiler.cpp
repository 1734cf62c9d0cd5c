#include "plugins/gpu/cuda/compiler.hpp"

#include <cuda.h>
#include <nvrtc.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>

#include "tenon/sdk/error.hpp"

namespace tenon::gpu {
namespace {

/// NVRTC opens its builtins by their bare name, which finds them only on the loader's path, or if they are open
/// already.
void open_builtins(const Library& library) {
  void* const get_version = library.find("nvrtcVersion");
  int major = 0;
  int minor = 0;
  Dl_info found;
  if (reinterpret_cast<decltype(&nvrtcVersion)>(get_version)(&major, &minor) != NVRTC_SUCCESS) return;
  if (dladdr(get_version, &found) == 0) return;
  std::filesystem::path file = found.dli_fname;
  dlopen(file.replace_filename(text("libnvrtc-builtins.so.", major, ".", minor)).c_str(), RTLD_NOW | RTLD_LOCAL);
}

const Library& nvrtc() {
  static const Library library = [] {
    // What this file calls has not changed since CUDA 11.2, whose version is in the library's name up to 11.8.
    std::vector<std::string> versions;
    for (int major = CUDA_VERSION / 1000; major > 11; --major) versions.push_back(to_text(major));
    versions.emplace_back("11.2");
    const Library opened = toolkit_library("the CUDA toolkit's NVRTC", "nvrtc", versions);
    open_builtins(opened);
    return opened;
  }();
  return library;
}

void check(nvrtcResult status, const char* function) {
  if (status != NVRTC_SUCCESS) fail(function, " failed: ", TENON_IMPORT(nvrtc, nvrtcGetErrorString)(status));
}

#define NVRTC(function, ...) check(TENON_IMPORT(nvrtc, function)(__VA_ARGS__), #function)

/// The newest architecture that NVRTC knows, and that is no newer than the GPU's.
int nearest_architecture(int capability) {
  int count = 0;
  NVRTC(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> known(count);  // ascending
  NVRTC(nvrtcGetSupportedArchs, known.data());
  require(capability >= known.front(), "the GPU has the compute capability ", capability, ", but NVRTC needs at least ",
          known.front());
  return *(std::upper_bound(known.begin(), known.end(), capability) - 1);
}

/// Empty if the user has no folder for caches.
std::filesystem::path cache_folder() {
  const char* caches = std::getenv("XDG_CACHE_HOME");
  if (caches != nullptr && *caches != '\0') return std::filesystem::path(caches) / "tenon/cuda";
  const char* home = std::getenv("HOME");
  return home != nullptr ? std::filesystem::path(home) / ".cache/tenon/cuda" : "";
}

std::string digest(std::string_view content) { return text(std::hash<std::string_view>()(content), "\n"); }

}  // namespace

Library toolkit_library(const char* what, const std::string& name, const std::vector<std::string>& versions) {
  const char* given = std::getenv("CUDA_HOME");
  const std::string home = given != nullptr && *given != '\0' ? given : "/usr/local/cuda";
  std::vector<std::string> files;
  for (const std::string& version : versions) {
    for (const std::string& folder : {std::string(), home + "/lib64/", home + "/lib/"}) {
      files.push_back(text(folder, "lib", name, ".so.", version));
    }
  }
  return {what, files};
}

std::string compile_for_cuda(const std::string& source, int capability) {
  // For a GPU that is newer than NVRTC, the driver finishes the work from PTX.
  const int architecture = nearest_architecture(capability);
  const bool is_exact = architecture == capability;
  const std::string target = text("--gpu-architecture=", is_exact ? "sm_" : "compute_", architecture);
  const char* options[] = {target.c_str(), "--std=c++17"};

  nvrtcProgram program = nullptr;
  NVRTC(nvrtcCreateProgram, &program, source.c_str(), "tenon.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            TENON_IMPORT(nvrtc, nvrtcDestroyProgram));
  const auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    check(get_size(program, &size), "asking NVRTC for a size");
    std::string content(size, '\0');
    check(get(program, content.data()), "asking NVRTC for a result");
    return content;
  };
  const nvrtcResult status = TENON_IMPORT(nvrtc, nvrtcCompileProgram)(program, std::size(options), options);
  if (status != NVRTC_SUCCESS) {
    fail("NVRTC failed with ", TENON_IMPORT(nvrtc, nvrtcGetErrorString)(status), ": ",
         fetch(TENON_IMPORT(nvrtc, nvrtcGetProgramLogSize), TENON_IMPORT(nvrtc, nvrtcGetProgramLog)).c_str());
  }
  return is_exact ? fetch(TENON_IMPORT(nvrtc, nvrtcGetCUBINSize), TENON_IMPORT(nvrtc, nvrtcGetCUBIN))
                  : fetch(TENON_IMPORT(nvrtc, nvrtcGetPTXSize), TENON_IMPORT(nvrtc, nvrtcGetPTX));
}

// A file holds a digest of the image, so that a damaged one is compiled again, and then the image. A cache that cannot
// be written only costs time.
std::string cached_for_cuda(const std::string& source, int capability) {
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) return compile_for_cuda(source, capability);
  int major = 0;
  int minor = 0;
  NVRTC(nvrtcVersion, &major, &minor);
  const std::filesystem::path path =
      folder / text(std::hash<std::string>()(source), "-sm", capability, "-nvrtc", major, ".", minor);

  std::ifstream file(path, std::ios::binary);
  const std::string kept{std::istreambuf_iterator<char>(file), {}};
  std::string image = kept.substr(kept.find('\n') + 1);
  if (kept.starts_with(digest(image))) return image;

  image = compile_for_cuda(source, capability);
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string draft = text(path.string(), ".", gettid());
  std::ofstream(draft, std::ios::binary) << digest(image) << image;
  std::filesystem::rename(draft, path, ignored);
  return image;
}

}  // namespace tenon::gpu
