// Attributes: reading a node's, and giving them to a new one.
#pragma once

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "tenon/sdk/tensor_view.hpp"

namespace tenon {

using Floats = std::vector<double>;
using Strings = std::vector<std::string>;

/// A graph attribute. The outer values that it captures travel with it.
struct Body {
  int input_count() const { return arity().first; }
  int output_count() const { return arity().second; }

  const TenonBody* handle = nullptr;

 private:
  std::pair<int32_t, int32_t> arity() const {
    std::pair<int32_t, int32_t> counts;
    detail::host->body_arity(handle, &counts.first, &counts.second);
    return counts;
  }
};

namespace detail {

template <class T>
constexpr int32_t attribute_type() {
  if (std::is_floating_point_v<T>) return TENON_ATTRIBUTE_FLOAT;
  if (std::is_integral_v<T> || std::is_same_v<T, DType>) return TENON_ATTRIBUTE_INT;
  if (std::is_convertible_v<T, std::string_view>) return TENON_ATTRIBUTE_STRING;
  if (std::is_same_v<T, Floats>) return TENON_ATTRIBUTE_FLOATS;
  if (std::is_same_v<T, Ints>) return TENON_ATTRIBUTE_INTS;
  if (std::is_same_v<T, Strings>) return TENON_ATTRIBUTE_STRINGS;
  if (std::is_same_v<T, Body>) return TENON_ATTRIBUTE_GRAPH;
  if (std::is_same_v<T, Type>) return TENON_ATTRIBUTE_TYPE;
  return TENON_ATTRIBUTE_TENSOR;
}

template <class T>
T decode(const TenonAttribute& from) {
  require(from.type == attribute_type<T>(), "the attribute '", from.name, "' was read as another type than it has");
  const auto* reals = static_cast<const double*>(from.data);
  const auto* ints = static_cast<const int64_t*>(from.data);
  const auto* chars = static_cast<const char*>(from.data);
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(*reals);
  } else if constexpr (std::is_same_v<T, DType>) {
    return to_dtype(*ints);
  } else if constexpr (std::is_integral_v<T>) {
    const auto narrow = static_cast<T>(*ints);
    // Runtimes disagree on a flag of 2: some ask whether it is 1, and some whether it is not 0.
    require(static_cast<int64_t>(narrow) == *ints && (std::is_signed_v<T> || *ints >= 0), "the attribute '", from.name,
            "' is ", *ints, std::is_same_v<T, bool> ? ", but must be 0 or 1" : ", which is out of range");
    return narrow;
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    return chars;
  } else if constexpr (std::is_same_v<T, Floats>) {
    return {reals, reals + from.count};
  } else if constexpr (std::is_same_v<T, Ints>) {
    return {ints, ints + from.count};
  } else if constexpr (std::is_same_v<T, Strings>) {
    Strings items;
    for (int64_t i = 0; i < from.count; ++i) chars += items.emplace_back(chars).size() + 1;
    return items;
  } else if constexpr (std::is_same_v<T, Body>) {
    return {static_cast<const TenonBody*>(from.data)};
  } else if constexpr (std::is_same_v<T, Type>) {
    return TypeView(static_cast<const TenonTensor*>(from.data)).type();
  } else {
    return TensorView(static_cast<const TenonTensor*>(from.data));
  }
}

}  // namespace detail

/// A name and a value, as in {"axis", 1}, {"mode", "edge"} or {"perm", Ints{1, 0}}. A tensor or a body is borrowed.
class Attribute {
 public:
  template <class T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_same_v<T, DType>, int> = 0>
  Attribute(std::string_view name, T number) : Attribute(name, detail::attribute_type<T>(), 1) {
    if constexpr (std::is_floating_point_v<T>) {
      reals_.push_back(number);
    } else {
      ints_.push_back(static_cast<int64_t>(number));
    }
  }
  Attribute(std::string_view name, const Ints& items) : Attribute(name, TENON_ATTRIBUTE_INTS, items.size()) {
    ints_ = items;
  }
  Attribute(std::string_view name, const Floats& items) : Attribute(name, TENON_ATTRIBUTE_FLOATS, items.size()) {
    reals_ = items;
  }
  Attribute(std::string_view name, std::string_view item) : Attribute(name, TENON_ATTRIBUTE_STRING, 1) {
    chars_ = item;
  }
  Attribute(std::string_view name, const Strings& items) : Attribute(name, TENON_ATTRIBUTE_STRINGS, items.size()) {
    for (const std::string& item : items) chars_.append(item).push_back('\0');
  }
  Attribute(std::string_view name, Body body) : Attribute(name, TENON_ATTRIBUTE_GRAPH, 1) { borrowed_ = body.handle; }
  Attribute(std::string_view name, TensorView tensor) : Attribute(name, TENON_ATTRIBUTE_TENSOR, 1) {
    borrowed_ = tensor.abi();
  }
  /// Borrows an attribute of another node.
  explicit Attribute(const TenonAttribute& other) : Attribute(other.name, other.type, other.count) {
    borrowed_ = other.data;
  }
  // Out of line, since rules make and drop many of these.
  [[gnu::noinline]] Attribute(const Attribute&) = default;
  [[gnu::noinline]] Attribute& operator=(const Attribute&) = default;
  [[gnu::noinline]] ~Attribute() {}  // NOLINT(modernize-use-equals-default)

  const std::string& name() const { return name_; }

  /// Points into this object.
  TenonAttribute abi() const {
    const void* data = chars_.c_str();
    if (!ints_.empty()) data = ints_.data();
    if (!reals_.empty()) data = reals_.data();
    return {sizeof(TenonAttribute), type_, name_.c_str(), count_, borrowed_ != nullptr ? borrowed_ : data};
  }

 private:
  [[gnu::noinline]] Attribute(std::string_view name, int32_t type, size_t count)
      : name_(name), type_(type), count_(static_cast<int64_t>(count)) {}

  std::string name_;
  int32_t type_;
  int64_t count_;
  Ints ints_;
  Floats reals_;
  std::string chars_;
  const void* borrowed_ = nullptr;
};

using Attributes = std::vector<Attribute>;

/// The attributes of the node that a rule or a kernel is working on.
class AttributeReader {
 public:
  explicit AttributeReader(const TenonNode* node) : node_(node) {}

  /// Whether the node gives it, or the schema has a default.
  bool has_attribute(const char* name) const {
    auto found = detail::sized<TenonAttribute>();
    return detail::host->attribute(node_, name, &found) != 0;
  }

  /// T is a number, bool, DType, std::string, std::string_view, Ints, Floats, Strings, TensorView, Body or Type.
  template <class T>
  [[gnu::noinline]] T attribute(const char* name) const {
    auto found = detail::sized<TenonAttribute>();
    require(detail::host->attribute(node_, name, &found) != 0, "the attribute '", name, "' is missing");
    return detail::decode<T>(found);
  }

  template <class T>
  T attribute_or(const char* name, T fallback) const {
    return has_attribute(name) ? attribute<T>(name) : std::move(fallback);
  }

  /// Whether the node's products may round their operands to bfloat16. See trait::safe_in_bf16.
  bool allows_bf16() const { return attribute_or(TENON_BF16_ANNOTATION, false); }

 protected:
  const TenonNode* node_;
};

}  // namespace tenon
