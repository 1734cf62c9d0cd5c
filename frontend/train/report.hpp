#pragma once

#include <filesystem>

#include "tenon/session_file.hpp"

namespace tenon {

/// Writes one page, with no script and no link, that plots a run's metrics.jsonl and shows its settings.
void write_report(const std::filesystem::path& file, const std::filesystem::path& metrics, const SessionFile& settings);

/// Whether a file that starts so is such a page.
bool is_report(std::string_view start);

}  // namespace tenon
