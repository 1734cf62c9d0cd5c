#include "core/packs/host.hpp"

#include "tenon/support/log.hpp"

namespace tenon {
namespace {

void log_for_pack(int32_t level, const char* message) {
  const auto write = level >= TENON_LOG_WARNING ? log::warning : level == TENON_LOG_INFO ? log::info : log::debug;
  guarded([&] { write(message); });
}

constinit TenonHost host_table = {sizeof host_table, TENON_ABI_MAJOR, TENON_ABI_MINOR,
                                  set_error,         last_error,      log_for_pack};

}  // namespace

const TenonHost& host() { return host_table; }

HostFunctions::HostFunctions(void (*serve)(TenonHost&)) { serve(host_table); }

}  // namespace tenon
