#include "frontend/data/json.hpp"

#include <nlohmann/json.hpp>

namespace tenon {
namespace {

// No file that is read has more than a few levels, and the conversion recurses.
constexpr int max_depth = 32;

Setting to_setting(const nlohmann::json& value, const std::string& path, int depth) {
  require(depth < max_depth, "JSON is nested deeper than the limit of ", max_depth);
  Setting setting;
  if (value.is_structured()) {
    setting.kind = value.is_object() ? Setting::Kind::map : Setting::Kind::list;
    for (auto item = value.begin(); item != value.end(); ++item) {
      const std::string key = value.is_object() ? item.key() : "";
      const std::string item_path = path.empty() || key.empty() ? path + key : text(path, ".", key);
      setting.items.emplace_back(to_setting(*item, item_path, depth + 1)).key = key;
    }
  } else if (!value.is_null()) {
    setting = value.is_string() ? value.get_ref<const std::string&>() : value.dump();
  }
  setting.where = path;
  return setting;
}

}  // namespace

Json::Json(std::string_view string)
    : text_(nlohmann::json(string).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)) {}

Json::Json(double number) : text_(nlohmann::json(number).dump()) {}

Json Json::object(const Members& members) {
  std::vector<std::string> parts;
  parts.reserve(members.size());
  for (const auto& [name, value] : members) parts.push_back(Json(name).text_ + ": " + value.text_);
  return written("{" + join(parts) + "}");
}

Json Json::written(std::string text) {
  Json json;
  json.text_ = std::move(text);
  return json;
}

Setting parse_json(std::string_view json) {
  try {
    return to_setting(nlohmann::json::parse(json), "", 0);
  } catch (const nlohmann::json::exception& error) {
    fail("not valid JSON: ", error.what());
  }
}

}  // namespace tenon
