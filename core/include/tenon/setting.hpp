// Settings as the user wrote them, in a session file, in Python's keyword arguments or in C++.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "tenon/sdk/error.hpp"

namespace tenon {

/// A tree of untyped text. Whoever reads a part gives it its type, and errors say where it was written.
/// In C++: Setting::map({{"type", "adam"}, {"lr", 1e-3}}).
struct Setting {
  enum class Kind { absent, scalar, list, map };

  Setting() = default;
  Setting(std::string_view scalar) : kind(Kind::scalar), text(scalar) {}
  Setting(const char* scalar) : Setting(std::string_view(scalar)) {}
  Setting(const std::string& scalar) : Setting(std::string_view(scalar)) {}
  Setting(double number);
  Setting(int number) : Setting(std::to_string(number)) {}
  Setting(bool flag) : Setting(flag ? "true" : "false") {}
  static Setting list(std::vector<Setting> items);
  static Setting map(std::initializer_list<std::pair<std::string, Setting>> entries);

  explicit operator bool() const { return kind != Kind::absent; }
  /// Absent if this map has no such key, or is itself absent.
  const Setting& operator[](std::string_view name) const;

  /// Numbers may be written 1e3, and booleans yes or no, in any case.
  const std::string& as_string() const;
  double as_real() const;
  int64_t as_integer() const;
  bool as_boolean() const;
  /// A list's items, a scalar as a list of one, and nothing if absent.
  std::vector<Setting> as_list() const;
  /// A map's entries, and nothing if absent.
  const std::vector<Setting>& entries() const;

  /// Refuses any other key, and names the nearest of these.
  void allow_only(const std::vector<std::string>& keys) const;
  /// Throws "<where>: <problem>".
  [[noreturn]] void refuse(const std::string& problem) const;

  Kind kind = Kind::absent;
  std::string key;    ///< in its map
  std::string where;  ///< "session.yaml:19: train.optimizer.lr"; the key serves if this is empty
  std::string text;
  std::vector<Setting> items;  ///< of a list or a map
};

}  // namespace tenon
