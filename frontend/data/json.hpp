// JSON, without its library's heavy header.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tenon/setting.hpp"

namespace tenon {

/// A value that is being written, as one line of text.
class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  Json(std::string_view string);
  Json(const char* string) : Json(std::string_view(string)) {}
  Json(const std::string& string) : Json(std::string_view(string)) {}
  Json(bool flag) : text_(flag ? "true" : "false") {}
  Json(std::integral auto number) : text_(std::to_string(number)) {}
  /// Reads back to the same bits. JSON has no infinity or NaN, which become null.
  Json(double number);

  template <class List>
  static Json array(const List& items) {
    return written("[" + join(std::vector<Json>(items.begin(), items.end())) + "]");
  }
  static Json object(const Members& members);

  friend const std::string& to_text(const Json& json) { return json.text_; }

 private:
  static Json written(std::string text);

  std::string text_ = "null";
};

/// A list or map that is too long for the tree, where it stays empty.
struct FlatJson {
  std::string where;
  std::vector<std::string> scalars;  ///< all the keys and scalars inside it, in order
  size_t items = 0;                  ///< how many items or entries it has itself
};

/// Numbers and booleans become their text, and null an absent setting. Each `where` is the key path.
Setting parse_json(std::string_view json, const std::vector<FlatJson*>& flat = {});

}  // namespace tenon
