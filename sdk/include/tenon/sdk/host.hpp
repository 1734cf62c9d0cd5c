// The pack's side of the boundary: exceptions inside, statuses across.
#pragma once

#include <exception>
#include <string>

#include "tenon/abi.h"
#include "tenon/sdk/error.hpp"

namespace tenon {
namespace detail {

inline const TenonHost* host = nullptr;

/// Thrown by whatever needs a size or a value that is not known yet. It ends a shape rule early, with the outputs as
/// set so far, and puts a kernel's preparation off until the run.
struct NotYet {};

inline void check(TenonStatus status) {
  if (status != TENON_OK) fail(host->error());
}

/// Turns the exception in flight into a status.
[[gnu::noinline]] inline TenonStatus current_status() noexcept {
  try {
    throw;
  } catch (const NotYet&) {
    return TENON_NOT_YET;
  } catch (const std::exception& error) {
    return host->fail(error.what());
  } catch (...) {
    return host->fail("an unknown exception was thrown");
  }
}

template <class F>
TenonStatus guarded(F&& f) noexcept {
  try {
    f();
    return TENON_OK;
  } catch (...) {
    return current_status();
  }
}

/// A zeroed struct of the C interface, with its size set.
template <class Struct>
Struct sized() {
  Struct made{};
  made.size = sizeof made;
  return made;
}

}  // namespace detail

inline void log_debug(const std::string& message) { detail::host->log(TENON_LOG_DEBUG, message.c_str()); }
inline void log_warning(const std::string& message) { detail::host->log(TENON_LOG_WARNING, message.c_str()); }

}  // namespace tenon
