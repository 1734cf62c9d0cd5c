// Errors, and the text that goes into them.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tenon {

/// A bad model, array, setting or pack.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline std::string to_text(std::string_view text) { return std::string(text); }

template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
std::string to_text(T number) {
  if constexpr (std::is_integral_v<T>) {
    return std::to_string(number);
  } else {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%g", static_cast<double>(number));
    return digits;
  }
}

/// "a, b, c"
template <class List>
std::string join(const List& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text.append(gap).append(to_text(item));
    gap = separator;
  }
  return text;
}

template <class T>
std::string to_text(const std::vector<T>& items) {
  return "[" + join(items) + "]";
}

namespace detail {

/// A part of a message, turned into text only when the message is needed.
struct Part {
  Part(const char* text)
      : object(text), print([](const void* p) { return std::string(static_cast<const char*>(p)); }) {}
  template <class T>
  Part(const T& value) : object(&value), print([](const void* p) { return to_text(*static_cast<const T*>(p)); }) {}

  const void* object;
  std::string (*print)(const void*);
};

[[gnu::noinline]] inline std::string concatenate(std::initializer_list<Part> parts) {
  std::string text;
  for (const Part& part : parts) text += part.print(part.object);
  return text;
}

[[noreturn, gnu::noinline, gnu::cold]] inline void raise(std::initializer_list<Part> parts) {
  throw Error(concatenate(parts));
}

}  // namespace detail

/// Concatenates strings, numbers, shapes, element types and anything else with a to_text().
template <class... Parts>
std::string text(const Parts&... parts) {
  return detail::concatenate({parts...});
}

/// Says what is wrong: what was found and what was expected. The host adds the node, the op and the pack.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  detail::raise({parts...});
}

template <class... Parts>
[[gnu::always_inline]] inline void require(bool condition, const Parts&... parts) {
  if (!condition) detail::raise({parts...});
}

}  // namespace tenon
