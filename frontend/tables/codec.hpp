// The libraries for images and sound are opened on first use, so that a program which needs none starts without them.
#pragma once

#include <dlfcn.h>

#include "tenon/sdk/error.hpp"

namespace tenon::tables {

struct Codec {
  void* find(const char* symbol) const {
    void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    void* found = library != nullptr ? dlsym(library, symbol) : nullptr;
    if (found == nullptr) fail("this needs the package ", package, ": ", std::string(dlerror()));
    return found;
  }

  const char* file;
  const char* package;
};

/// The function that the codec's header declares.
#define TENON_FROM(codec, function)                                                              \
  ([] {                                                                                          \
    static auto* const found = reinterpret_cast<decltype(&(function))>((codec).find(#function)); \
    return found;                                                                                \
  }())

}  // namespace tenon::tables
