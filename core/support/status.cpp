#include "core/support/status.hpp"

#include <new>
#include <string>
#include <utility>

#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

thread_local std::string kept_message;

}  // namespace

TenonStatus set_error(const char* message) {
  kept_message = message;
  return TENON_ERROR;
}

const char* last_error() { return kept_message.c_str(); }

TenonStatus report_exception() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return set_error("out of memory");
  } catch (const std::exception& error) {
    return set_error(error.what());
  }
}

void raise_status(TenonStatus status) {
  if (status == TENON_NOT_YET) fail("it needs a rank, a size or a constant input that is not known before the run");
  fail(kept_message.empty() ? "the pack failed without saying why" : std::exchange(kept_message, {}));
}

}  // namespace tenon
