#include "tenon/setting.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "tenon/support/text.hpp"

namespace tenon {
namespace {

std::string found(const Setting& setting) {
  switch (setting.kind) {
    case Setting::Kind::scalar: return "'" + setting.text + "'";
    case Setting::Kind::list: return "a list";
    case Setting::Kind::map: return "a map";
    default: return "nothing";
  }
}

template <class T>
bool parse(std::string_view digits, T& number) {
  if (digits.starts_with('+')) digits.remove_prefix(1);
  const auto [stop, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return failure == std::errc() && stop == digits.data() + digits.size();
}

}  // namespace

Setting::Setting(double number) : kind(Kind::scalar) {
  char digits[32];
  text.assign(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

Setting Setting::list(std::vector<Setting> items) {
  Setting made;
  made.kind = Kind::list;
  made.items = std::move(items);
  return made;
}

Setting Setting::map(std::initializer_list<std::pair<std::string, Setting>> entries) {
  Setting made;
  made.kind = Kind::map;
  for (const auto& [name, value] : entries) made.items.emplace_back(value).key = name;
  return made;
}

const Setting& Setting::operator[](std::string_view name) const {
  static const Setting absent;
  for (const Setting& entry : entries()) {
    if (entry.key == name) return entry;
  }
  return absent;
}

const std::string& Setting::as_string() const {
  if (kind != Kind::scalar) refuse("expected a name, but found " + found(*this));
  return text;
}

double Setting::as_real() const {
  double number = 0;
  if (kind != Kind::scalar || !parse(text, number) || !std::isfinite(number)) {
    refuse("expected a number, but found " + found(*this));
  }
  return number;
}

int64_t Setting::as_integer() const {
  constexpr double largest_exact = 0x1p53;
  if (int64_t number = 0; kind == Kind::scalar && parse(text, number)) return number;
  double real = 0;
  if (kind != Kind::scalar || !parse(text, real) || real != std::trunc(real) || std::abs(real) > largest_exact) {
    refuse("expected a whole number, but found " + found(*this));
  }
  return static_cast<int64_t>(real);
}

bool Setting::as_boolean() const {
  const std::string word = lowercase(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word != "false" && word != "no" && word != "off") refuse("expected true or false, but found " + found(*this));
  return false;
}

std::vector<Setting> Setting::as_list() const {
  if (kind == Kind::map) refuse("expected a list, but found a map");
  return kind == Kind::scalar ? std::vector{*this} : items;
}

const std::vector<Setting>& Setting::entries() const {
  if (kind == Kind::scalar || kind == Kind::list) refuse("expected keys with values, but found " + found(*this));
  return items;
}

void Setting::allow_only(const std::vector<std::string>& keys) const {
  for (const Setting& entry : entries()) {
    if (std::find(keys.begin(), keys.end(), entry.key) == keys.end()) {
      entry.refuse("unknown key '" + entry.key + "'" + suggest(entry.key, keys));
    }
  }
}

void Setting::refuse(const std::string& problem) const {
  const std::string& place = where.empty() ? key : where;
  fail(place, place.empty() ? "" : ": ", problem);
}

}  // namespace tenon
