#include "frontend/data/json.hpp"

#include <nlohmann/json.hpp>

namespace tenon {
namespace {

// No file that is read has more than a few levels. A header with 100,000 arrays takes about 150 MiB.
constexpr size_t max_depth = 32;
constexpr size_t max_tree_bytes = size_t{512} << 20;

/// Builds the tree as the text is read, so that the limits hold before the memory is taken.
class SettingBuilder : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit SettingBuilder(const std::vector<FlatJson*>& flat) : all_flat_(flat) {}

  bool null() override { return add({}); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(int64_t number) override { return add(to_text(number)); }
  bool number_unsigned(uint64_t number) override { return add(to_text(number)); }
  bool number_float(double /*number*/, const std::string& written) override { return add(written); }
  bool string(std::string& chars) override { return flat_ != nullptr ? add_flat(chars) : add(chars); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_object(size_t /*size*/) override { return add(Setting::map({})); }
  bool start_array(size_t /*size*/) override { return add(Setting::list({})); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    if (flat_depth_ > 0) {
      --flat_depth_;
    } else {
      open_.pop_back();
      flat_ = nullptr;
    }
    return true;
  }
  bool key(std::string& name) override {
    (flat_ != nullptr ? flat_->scalars.emplace_back() : key_) = name;
    return true;
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const nlohmann::json::exception& error) override {
    fail("not valid JSON: ", error.what());
  }

  Setting root;

 private:
  bool add_flat(const std::string& scalar) {
    count(sizeof(std::string));
    if (flat_depth_ == 0) ++flat_->items;
    flat_->scalars.push_back(scalar);
    return true;
  }

  void count(size_t bytes) {
    bytes_ += bytes;
    require(bytes_ <= max_tree_bytes, "its JSON takes more than the limit of ", max_tree_bytes >> 20, " MiB to hold");
  }

  bool add(Setting value) {
    const bool opens = value.kind == Setting::Kind::map || value.kind == Setting::Kind::list;
    if (flat_ != nullptr) {
      if (!opens) return add_flat(value.text);
      if (flat_depth_++ == 0) ++flat_->items;
      return true;
    }
    require(open_.size() < max_depth, "JSON is nested deeper than the limit of ", max_depth);
    value.key = std::exchange(key_, {});
    const std::string& path = (open_.empty() ? root : *open_.back()).where;
    value.where = text(path, path.empty() || value.key.empty() ? "" : ".", value.key);
    count(sizeof value + value.where.size());
    Setting& added = open_.empty() ? root = std::move(value) : open_.back()->items.emplace_back(std::move(value));
    if (!opens) return true;
    open_.push_back(&added);
    for (FlatJson* flat : all_flat_) {
      if (flat->where == added.where) flat_ = flat;
    }
    return true;
  }

  std::vector<FlatJson*> all_flat_;
  FlatJson* flat_ = nullptr;  // the one that is open
  size_t flat_depth_ = 0;     // how many lists and maps are open inside it
  std::vector<Setting*> open_;
  std::string key_;
  size_t bytes_ = 0;
};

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

Setting parse_json(std::string_view json, const std::vector<FlatJson*>& flat) {
  SettingBuilder builder(flat);
  nlohmann::json::sax_parse(json, &builder);
  return std::move(builder.root);
}

}  // namespace tenon
