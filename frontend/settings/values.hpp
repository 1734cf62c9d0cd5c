// Reads the kinds of value that many keys have. Each leaves its result as it is if the key is absent.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "tenon/setting.hpp"
#include "tenon/support/text.hpp"

namespace tenon::keys {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// Keeps products of counts within 64 bits.
inline constexpr int64_t max_count = int64_t{1} << 40;

inline bool contains(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

inline Setting* find_entry(Setting& map, std::string_view key) {
  const auto found = std::ranges::find(map.items, key, &Setting::key);
  return found == map.items.end() ? nullptr : &*found;
}

inline void read_count(const Setting& setting, int64_t& count, int64_t least = 1, int64_t most = max_count) {
  if (!setting) return;
  count = setting.as_integer();
  if (count < least) setting.refuse(text("is ", setting.text, "; expected at least ", least));
  if (count > most) setting.refuse(text("is ", setting.text, "; expected at most ", most));
}

inline void read_amount(const Setting& setting, double& amount) {
  if (!setting) return;
  amount = setting.as_real();
  if (!std::isfinite(amount) || amount < 0) setting.refuse(text("is ", setting.text, "; expected 0 or more"));
}

inline void read_flag(const Setting& setting, bool& flag) {
  if (setting) flag = setting.as_boolean();
}

/// The position among `choices`; the first is the default.
inline size_t read_choice(const Setting& setting, const Names& choices) {
  if (!setting) return 0;
  const std::string chosen = lowercase(setting.as_string());
  if (!contains(choices, chosen)) setting.refuse(text("'", setting.text, "' is unknown", suggest(chosen, choices)));
  return std::ranges::find(choices, chosen) - choices.begin();
}

inline fs::path read_path(const Setting& setting) {
  if (!setting) return {};
  if (setting.as_string().empty()) setting.refuse("is empty; expected a path");
  const char* home = std::getenv("HOME");
  return home != nullptr && setting.text.starts_with("~/") ? home + setting.text.substr(1) : setting.text;
}

inline void anchor_paths(Setting* setting, const fs::path& folder) {
  if (setting == nullptr) return;
  if (setting->kind == Setting::Kind::scalar) setting->text = (folder / read_path(*setting)).string();
  for (Setting& item : setting->items) anchor_paths(&item, folder);
}

}  // namespace tenon::keys
