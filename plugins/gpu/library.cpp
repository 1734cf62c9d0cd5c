#include "plugins/gpu/library.hpp"

#include <dlfcn.h>

#include "tenon/sdk/error.hpp"

namespace tenon::gpu {

Library::Library(const char* what, const std::vector<std::string>& files) : what_(what) {
  std::string reason;
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (reason.empty()) reason = dlerror();
  }
  fail(what, " is missing: ", reason);
}

void* Library::find(const char* symbol) const {
  void* found = dlsym(handle_, symbol);
  require(found != nullptr, what_, " is too old: it has no ", symbol);
  return found;
}

}  // namespace tenon::gpu
