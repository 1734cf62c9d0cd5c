// What the fuzzers share. docs/testing.md says how to run them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <new>
#include <string_view>

#include "tenon/sdk/error.hpp"

namespace tenon::fuzz {

/// An input may be refused, with an Error or for lack of memory. Any other exception is a finding.
template <class F>
void attempt(F f) {
  try {
    f();
  } catch (const Error&) {
  } catch (const std::bad_alloc&) {
  }
}

inline std::string_view as_chars(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// A temporary folder with the model and the arrays of the tests' `project` fixture, under the same names.
const std::filesystem::path& project();

/// Writes a file of that folder, and returns its path.
std::filesystem::path put(const std::filesystem::path& name, std::string_view bytes);

}  // namespace tenon::fuzz
