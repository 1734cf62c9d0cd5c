// Shared libraries, opened on first use, so that a pack loads at once, and on a machine that lacks them.
#pragma once

#include <dlfcn.h>

#include <string>
#include <vector>

#include "tenon/sdk/error.hpp"

namespace tenon {

/// Is never closed.
class Library {
 public:
  /// Opens the first of `files` that loads. `what` says in the error what to install.
  Library(const char* what, const std::vector<std::string>& files) : what_(what) {
    std::string reason;
    for (const std::string& file : files) {
      handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
      if (reason.empty()) reason = dlerror();
    }
    fail(what, " is missing: ", reason);
  }

  bool has(const char* symbol) const { return dlsym(handle_, symbol) != nullptr; }

  void* find(const char* symbol) const {
    void* found = dlsym(handle_, symbol);
    require(found != nullptr, what_, " is too old: it has no ", symbol);
    return found;
  }

 private:
  const char* what_;
  void* handle_ = nullptr;
};

}  // namespace tenon

/// Expands macros first, by which headers give a function's name its version.
#define TENON_SPELLING(name) TENON_QUOTED(name)
#define TENON_QUOTED(name) #name

/// The function that a header declares, from the Library that `library()` returns.
#define TENON_IMPORT(library, function)                                                                           \
  ([] {                                                                                                           \
    static auto* const found = reinterpret_cast<decltype(&(function))>(library().find(TENON_SPELLING(function))); \
    return found;                                                                                                 \
  }())
