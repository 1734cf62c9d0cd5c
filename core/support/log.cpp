#include "tenon/support/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <cstdlib>

namespace tenon::log {
namespace {

// Not in spdlog's registry, which belongs to the program.
spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("tenon", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("%^%l%$: %v");
    if (const char* level = std::getenv("SPDLOG_LEVEL")) made.set_level(spdlog::level::from_str(level));
    return made;
  }();
  return instance;
}

}  // namespace

bool shows_debug() { return logger().should_log(spdlog::level::debug); }
void debug(const std::string& message) { logger().log(spdlog::level::debug, spdlog::string_view_t(message)); }
void info(const std::string& message) { logger().log(spdlog::level::info, spdlog::string_view_t(message)); }
void warning(const std::string& message) { logger().log(spdlog::level::warn, spdlog::string_view_t(message)); }

}  // namespace tenon::log
