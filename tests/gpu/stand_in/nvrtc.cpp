// NVRTC, by the host's compiler. An image is its own length, and then a shared library.
#include <dlfcn.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

struct _nvrtcProgram {
  std::string source;
  std::string log;
  std::string image;
};

namespace {

constexpr int hopper = 90;

void replace_line(std::string& source, const std::string& start, const std::string& replacement) {
  const size_t at = source.find(start);
  if (at != std::string::npos) source.replace(at, source.find('\n', at) - at, replacement);
}

/// Replaces the lines of PTX, and puts each kernel's entry before it, under the same #if.
std::string for_the_host(std::string source) {
  replace_line(source, "asm(\"cvt.f32.f16", "value = ((const _Float16*)from)[i];");
  replace_line(source, "asm(\"cvt.rn.f16.f32", "bits = same_bits<ushort>((_Float16)value);");
  const std::string marker = "\nKERNEL ";
  for (size_t at = source.find(marker); at != std::string::npos; at = source.find(marker, at + 1)) {
    const std::string declaration = source.substr(at, source.find(')', at) + 1 - at);
    const std::string name = declaration.substr(marker.size(), declaration.find('(') - marker.size());
    const std::string entry = declaration + "; ENTRY(" + name + ")";
    source.insert(at, entry);
    at += entry.size();
  }
  return "#include \"tests/gpu/stand_in/prelude.h\"\n" + source;
}

std::string content_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

nvrtcResult give_size(const std::string& content, size_t* size) {
  *size = content.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& content, char* to) {
  to[content.copy(to, content.size())] = '\0';
  return NVRTC_SUCCESS;
}

}  // namespace

const char* nvrtcGetErrorString(nvrtcResult status) {
  return status == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE ? "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE" : "an error";
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  *architectures = hopper;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* made, const char* source, const char*, int, const char* const*,
                               const char* const*) {
  *made = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
  // NVIDIA's opens its builtins by their bare name too.
  if (dlopen("libnvrtc-builtins.so.0.0", RTLD_NOW) == nullptr) return NVRTC_ERROR_BUILTIN_OPERATION_FAILURE;
  const auto folder = std::filesystem::temp_directory_path() / ("stand-in-nvrtc-" + std::to_string(gettid()));
  std::filesystem::create_directory(folder);
  std::ofstream(folder / "program.cpp") << for_the_host(program->source);
  const std::string command = "cd '" + folder.string() +
                              "' && '" COMPILER "' -std=c++14 -O1 -w -shared -fPIC -Wl,-Bsymbolic -I'" ROOT
                              "' program.cpp -o program.so 2>log";
  const bool has_compiled = std::system(command.c_str()) == 0;
  const std::string library = content_of(folder / "program.so");
  const size_t length = library.size();
  program->image = std::string(reinterpret_cast<const char*>(&length), sizeof length) + library;
  program->log = content_of(folder / "log");
  std::filesystem::remove_all(folder);
  return has_compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) { return give_size(program->log, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return give(program->log, log); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return give_size(program->image, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) { return give(program->image, image); }
