#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tenon::checking {

/// The symbols that a shared library exports, but for the linker's own. Nothing if its section headers were stripped.
std::optional<std::vector<std::string>> exported_symbols(const std::filesystem::path& file);

}  // namespace tenon::checking
