// Array files are mapped, so another program can change one while it is in use. Replacing or deleting it does no harm,
// since the mapping keeps the old file.
#pragma once

#include <filesystem>
#include <functional>

#include "frontend/data/formats.hpp"

namespace tenon {

/// A file's bytes, mapped. Their owner, which arrays that share them have too, knows the file.
Bytes map_watched(const std::filesystem::path& file);
bool is_watched(const std::shared_ptr<const void>& owner);

/// Calls `read`, in which this thread reads what `owner` holds. If that is a watched file which has shrunk or been
/// rewritten, it fails, and what was read is worthless.
void read_unchanged(const std::shared_ptr<const void>& owner, const std::function<void()>& read);

}  // namespace tenon
