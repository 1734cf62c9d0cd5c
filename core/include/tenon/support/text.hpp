#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tenon/sdk/error.hpp"

namespace tenon {

/// "; did you mean 'x'?" for the nearest of `known`, or if none is near, "; expected one of: a, b".
std::string suggest(std::string_view name, const std::vector<std::string>& known);

std::string lowercase(std::string_view name);

/// Calls f, and puts `place()` before the message of an Error that it throws.
template <class Place, class F>
decltype(auto) within(Place place, F f) {
  try {
    return f();
  } catch (const Error& error) {
    fail(place(), ": ", error.what());
  }
}

}  // namespace tenon
