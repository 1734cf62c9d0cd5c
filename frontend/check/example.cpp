#include "frontend/check/example.hpp"

#include <algorithm>
#include <charconv>

namespace tenon::checking {
namespace {

/// Reads an example's operands from left to right.
class Cursor {
 public:
  explicit Cursor(std::string_view chars) : rest_(chars) {}

  bool at_end() { return skip_spaces().empty(); }
  bool take(std::string_view token) {
    const bool is_next = skip_spaces().starts_with(token);
    if (is_next) rest_.remove_prefix(token.size());
    return is_next;
  }
  void expect(std::string_view token) { require(take(token), "expected '", token, "' at '", rest_, "'"); }

  double number() {
    // "0..4" is two numbers.
    const std::string_view digits = skip_spaces().substr(0, rest_.find(".."));
    double value = 0;
    const auto [stop, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(failure == std::errc(), "expected a number at '", rest_, "'");
    rest_.remove_prefix(stop - digits.data());
    return value;
  }

  std::vector<double> numbers_until(std::string_view close) {
    std::vector<double> items;
    for (; !take(close); take(",")) items.push_back(number());
    return items;
  }

  /// Takes the bracket that opens a shape, and the element type before it if there is one.
  std::optional<DType> open_shape() {
    for (const DType dtype : any_or_string.members()) {
      if (take(to_text(dtype) + "[")) return dtype;
    }
    expect("[");
    return std::nullopt;
  }

 private:
  std::string_view skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    return rest_;
  }

  std::string_view rest_;
};

Operand read_operand(Cursor& cursor) {
  if (cursor.take("_")) return {};
  Operand operand{.is_present = true, .dtype = cursor.open_shape()};
  const std::vector<double> sizes = cursor.numbers_until("]");
  operand.shape = Shape(sizes.begin(), sizes.end());
  if (cursor.take("{")) {
    operand.elements = cursor.numbers_until("}");
  } else if (cursor.take("in")) {
    const double low = cursor.number();
    cursor.expect("..");
    operand.range = {low, cursor.number()};
  }
  return operand;
}

std::string trimmed(std::string_view chars) {
  chars.remove_prefix(std::min(chars.find_first_not_of(" \n"), chars.size()));
  return std::string(chars.substr(0, chars.find_last_not_of(" \n") + 1));
}

/// From "<axis = 1, pads = [0, 1]>". A value may be a graph, and ONNX's parser judges it later.
std::map<std::string, std::string> read_attributes(std::string_view list) {
  const size_t close = list.rfind('>');
  require(close != std::string_view::npos, "expected '>' at the end of '", list, "'");
  std::map<std::string, std::string> attributes;
  int depth = 0;
  bool is_quoted = false;
  for (size_t start = 1, at = 1; at <= close; ++at) {
    const char next = list[at];
    if (next == '"' && list[at - 1] != '\\') is_quoted = !is_quoted;
    if (is_quoted) continue;
    if (next == '[' || next == '(' || next == '{') ++depth;
    if (next == ']' || next == ')' || next == '}') --depth;
    if (at < close && (next != ',' || depth > 0)) continue;
    const std::string_view entry = list.substr(start, at - start);
    const size_t name_end = std::min(entry.find_first_of(":="), entry.size());
    if (!trimmed(entry).empty()) attributes[trimmed(entry.substr(0, name_end))] = trimmed(entry.substr(name_end));
    start = at + 1;
  }
  return attributes;
}

std::string operand_text(const Operand& operand) {
  if (!operand.is_present) return "_";
  std::string made = text(operand.dtype ? to_text(*operand.dtype) : "", operand.shape);
  if (operand.elements) return text(made, "{", join(*operand.elements), "}");
  return operand.range ? text(made, " in ", operand.range->low, "..", operand.range->high) : made;
}

}  // namespace

Example Example::read(std::string_view notation) {
  const size_t bracket = std::min(notation.find('<'), notation.size());
  Example example;
  for (Cursor cursor(notation.substr(0, bracket)); !cursor.at_end(); cursor.take(",")) {
    if (cursor.take("->")) {
      example.outputs = static_cast<size_t>(std::clamp(cursor.number(), 0.0, 1000.0));
    } else {
      example.operands.push_back(read_operand(cursor));
    }
  }
  if (bracket < notation.size()) example.attributes = read_attributes(notation.substr(bracket));
  return example;
}

std::string Example::attribute_list() const {
  std::vector<std::string> entries;
  for (const auto& [name, rest] : attributes) entries.push_back(text(name, " ", rest));
  return entries.empty() ? "" : text(" <", join(entries), ">");
}

std::string Example::notation() const {
  std::vector<std::string> parts;
  for (const Operand& operand : operands) parts.push_back(operand_text(operand));
  while (!parts.empty() && parts.back() == "_") parts.pop_back();
  return text(join(parts), outputs ? text(" -> ", *outputs) : "", attribute_list());
}

}  // namespace tenon::checking
