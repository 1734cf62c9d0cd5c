// Vendors' libraries, opened on first use, so that a pack loads on a machine that lacks them.
#pragma once

#include <string>
#include <vector>

namespace tenon::gpu {

/// Is never closed.
class Library {
 public:
  /// Opens the first of `files` that loads. `what` says in the error what to install.
  Library(const char* what, const std::vector<std::string>& files);

  void* find(const char* symbol) const;

 private:
  const char* what_;
  void* handle_ = nullptr;
};

}  // namespace tenon::gpu

/// Expands macros first, by which headers give a function's name its version.
#define TENON_SPELLING(name) TENON_QUOTED(name)
#define TENON_QUOTED(name) #name

/// The function that a header declares, from the Library that `library()` returns.
#define TENON_IMPORT(library, function)                                                                           \
  ([] {                                                                                                           \
    static auto* const found = reinterpret_cast<decltype(&(function))>(library().find(TENON_SPELLING(function))); \
    return found;                                                                                                 \
  }())
