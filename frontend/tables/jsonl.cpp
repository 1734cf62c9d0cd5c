// A JSON object on each line, whose keys are the columns.
#include <algorithm>

#include "frontend/data/json.hpp"
#include "frontend/tables/cells.hpp"
#include "frontend/tables/text_shard.hpp"

namespace tenon::tables {
namespace {

class JsonlShard : public TextShard {
 public:
  using TextShard::TextShard;

 private:
  /// A key that is spelt exactly wins over those that differ in case or spaces.
  static const Setting& value_of(const Setting& object, const std::string& column) {
    std::vector<const Setting*> found;
    for (const Setting& entry : object.items) {
      if (entry.key == column) found.push_back(&entry);
    }
    if (found.empty()) {
      const std::string key = column_key(column);
      for (const Setting& entry : object.items) {
        if (column_key(entry.key) == key) found.push_back(&entry);
      }
    }
    if (found.size() == 1) return *found[0];
    require(found.empty(), "the object has ", found.size(), " keys named '", column, "'");
    Strings keys;
    for (const Setting& entry : object.items) keys.push_back(in_quotes(entry.key));
    fail("there is no column '", column, "'; the object has ", keys.empty() ? "no keys" : join(keys));
  }

  Strings take_row(std::string_view& chars) const override {
    const std::string_view line = first_line(chars);
    chars.remove_prefix(line.size());
    if (line.find_first_not_of(" \t\r\n") == std::string_view::npos) return {};
    require_utf8(line);
    const Setting object = parse_json(line);
    require(object.kind == Setting::Kind::map, "expected an object on each line, such as {\"", columns[0], "\": ...}");
    Strings cells;
    for (const std::string& column : columns) {
      const Setting& value = value_of(object, column);
      require(!value || value.kind == Setting::Kind::scalar, "column '", column, "' holds ",
              value.kind == Setting::Kind::list ? "a list" : "an object", "; expected text or a number");
      cells.push_back(value.text);
    }
    return cells;
  }
};

}  // namespace

std::unique_ptr<Shard> open_jsonl(const fs::path& file, const Strings& columns) {
  return std::make_unique<JsonlShard>(file, columns);
}

}  // namespace tenon::tables
