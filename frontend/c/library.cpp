// Errors, versions, releasing, and packs.
#include <new>

#include "frontend/c/boundary.hpp"
#include "tenon/packs.hpp"

namespace tenon::c {
namespace {

thread_local std::string last_message;
thread_local const char* last_error = "";

std::string message_in_flight() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception was thrown";
  }
}

}  // namespace

TenonStatus report(const char* function) noexcept {
  try {
    last_message = text(function, ": ", message_in_flight());
    last_error = last_message.c_str();
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
  }
  return TENON_ERROR;
}

}  // namespace tenon::c

using namespace tenon::c;

int32_t tenon_c_api_version() { return TENON_C_API_VERSION; }
const char* tenon_version() { return TENON_VERSION; }
const char* tenon_error() { return last_error; }

void tenon_release(void* object) { delete static_cast<Object*>(object); }

TenonStatus tenon_register_pack(TenonStatus (*entry)(void* user, const TenonHost* host, TenonPack* pack), void* user) {
  return at_boundary(__func__, [&] { tenon::register_pack(std::bind_front(given(entry, "entry"), user)); });
}
