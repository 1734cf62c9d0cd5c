// The runtime's log, on stderr. SPDLOG_LEVEL=debug shows more.
#pragma once

#include <string>

namespace tenon::log {

bool shows_debug();
void debug(const std::string& message);
void info(const std::string& message);
void warning(const std::string& message);

}  // namespace tenon::log
