// The host's side of the C interface: exceptions inside, statuses across.
#pragma once

#include "tenon/abi.h"

namespace tenon {

/// Each thread has one message. Returns TENON_ERROR.
TenonStatus set_error(const char* message);
const char* last_error();

/// Keeps the message of the exception in flight for the pack.
TenonStatus report_exception() noexcept;

/// For a function that a pack calls.
template <class F>
TenonStatus guarded(F&& f) noexcept {
  try {
    f();
    return TENON_OK;
  } catch (...) {
    return report_exception();
  }
}

/// Throws the error of a pack's callback.
[[noreturn]] void raise_status(TenonStatus status);

inline void check(TenonStatus status) {
  if (status != TENON_OK) raise_status(status);
}

/// The same, for a callback that may need what is not known yet; false if it does.
inline bool finished(TenonStatus status) {
  if (status != TENON_NOT_YET) check(status);
  return status == TENON_OK;
}

}  // namespace tenon
