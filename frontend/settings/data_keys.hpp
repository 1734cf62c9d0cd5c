#pragma once

#include <filesystem>

#include "tenon/data_options.hpp"

namespace tenon::keys {

const std::vector<std::string>& of_data();
DataOptions read_data(const Setting& tree);

/// Puts `folder` before the paths under `data:`.
void anchor_data_paths(Setting& data, const std::filesystem::path& folder);

/// Gives each `next_token` whose target has a prompt the key `scored`.
Setting with_prompts_unscored(Setting loss, const DataOptions& data);

}  // namespace tenon::keys
