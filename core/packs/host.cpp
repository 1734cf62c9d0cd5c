#include "core/packs/host.hpp"

#include <new>
#include <string>
#include <utility>

#include "core/support/log.hpp"
#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

thread_local std::string last_error;

TenonStatus set_error(const char* message) {
  last_error = message;
  return TENON_ERROR;
}

TenonHost make_host() {
  TenonHost table = {sizeof table, TENON_ABI_MAJOR, TENON_ABI_MINOR};
  table.fail = set_error;
  table.error = [] { return last_error.c_str(); };
  table.log = [](int32_t level, const char* message) {
    guarded([&] {
      (level >= TENON_LOG_WARNING ? log::warning : level == TENON_LOG_INFO ? log::info : log::debug)(message);
    });
  };
  serve_registration(table);
  serve_graph(table);
  serve_editor(table);
  serve_call(table);
  serve_threads(table);
  return table;
}

}  // namespace

const TenonHost& host() {
  static const TenonHost table = make_host();
  return table;
}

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
  fail(last_error.empty() ? "the pack failed without saying why" : std::exchange(last_error, {}));
}

}  // namespace tenon
