#pragma once

#include <stdexcept>
#include <string>

#include "tenon/sdk/error.hpp"

namespace tenon::checking {

/// A pack has broken its contract. It is no Error, with which a pack refuses an input.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Calls f, and turns an Error into a Fault that starts with `what`.
template <class F>
auto or_fault(const std::string& what, F f) {
  try {
    return f();
  } catch (const Error& error) {
    throw Fault(what + ": " + error.what());
  }
}

}  // namespace tenon::checking
