// PrintTensor, which lays a tensor out as NumPy does.
#include <cmath>
#include <cstdio>

#include "plugins/graphcore/schema.hpp"

namespace tenon {
namespace {

enum FloatFormat { automatic, fixed, scientific, each_its_own };

/// Stands in a list of positions for those that a summary leaves out.
constexpr int64_t gap = -1;

int64_t bounded(const AttributeReader& node, const char* name, int64_t low, int64_t high = INT32_MAX) {
  const auto number = node.attribute<int64_t>(name);
  require(number >= low && number <= high, name, " is ", number, ", but must be from ", low, " to ", high);
  return number;
}

struct Style {
  explicit Style(const AttributeReader& node)
      : threshold(bounded(node, "summariseThreshold", 0, INT64_MAX)),
        edge_items(bounded(node, "edgeItems", 0)),
        line_width(bounded(node, "maxLineWidth", 0)),
        digits(static_cast<int>(bounded(node, "digits", 0, 100))),
        format(static_cast<FloatFormat>(bounded(node, "floatFormat", automatic, each_its_own))),
        separator(static_cast<char>(bounded(node, "separator", 1, 127))),
        open(static_cast<char>(bounded(node, "openBracket", 1, 127))),
        close(static_cast<char>(bounded(node, "closeBracket", 1, 127))) {}

  int64_t threshold, edge_items;
  int64_t line_width;  ///< 0: no limit
  int digits;
  FloatFormat format;
  char separator, open, close;
};

/// NumPy's rule: scientific if the magnitudes are large, small or far apart.
FloatFormat format_for(const std::vector<long double>& numbers) {
  long double least = HUGE_VALL;
  long double most = 0;
  for (const long double number : numbers) {
    if (number == 0 || !std::isfinite(number)) continue;
    least = std::min(least, std::abs(number));
    most = std::max(most, std::abs(number));
  }
  return most >= 1e8 || least < 1e-4 || most > 1e3 * least ? scientific : fixed;
}

class Printer {
 public:
  Printer(TensorView tensor, const Style& style) : tensor_(tensor), style_(style) {
    std::vector<long double> numbers;  // which hold every 64-bit integer
    collect(0, 0, numbers);
    const FloatFormat format = style.format == automatic ? format_for(numbers) : style.format;
    for (const long double number : numbers)
      width_ = std::max(width_, words_.emplace_back(spell(number, format)).size());
    if (format == each_its_own) width_ = 0;
    write(0);
  }

  const std::string& text() const { return text_; }

 private:
  Ints shown(int axis) const {
    const int64_t size = tensor_.size(axis);
    const bool is_cut = tensor_.count() > style_.threshold && size > 2 * style_.edge_items;
    Ints positions;
    for (int64_t i = 0; i < (is_cut ? style_.edge_items : size); ++i) positions.push_back(i);
    if (is_cut) positions.push_back(gap);
    for (int64_t i = size - style_.edge_items; is_cut && i < size; ++i) positions.push_back(i);
    return positions;
  }

  void collect(int axis, int64_t offset, std::vector<long double>& numbers) const {
    if (axis == tensor_.rank()) {
      return load_as(tensor_.dtype(), tensor_.raw() + offset * size_of(tensor_.dtype()), 1, &numbers.emplace_back());
    }
    for (const int64_t i : shown(axis)) {
      if (i != gap) collect(axis + 1, offset * tensor_.size(axis) + i, numbers);
    }
  }

  std::string spell(long double number, FloatFormat format) const {
    if (tensor_.dtype() == DType::boolean) return number != 0 ? "True" : "False";
    const bool is_float = floats.contains(tensor_.dtype());
    const char* pattern = !is_float || format == fixed ? "%.*Lf" : format == scientific ? "%.*Le" : "%.*Lg";
    char word[512];  // the largest double has 309 digits before the point
    std::snprintf(word, sizeof word, pattern, is_float ? style_.digits : 0, number);
    return word;
  }

  void write(int axis) {
    if (axis == tensor_.rank()) {
      const std::string& word = words_[written_++];
      text_.append(std::max(width_, word.size()) - word.size(), ' ').append(word);
      return;
    }
    text_ += style_.open;
    bool is_first = true;
    for (const int64_t i : shown(axis)) {
      if (!std::exchange(is_first, false)) separate(axis, i == gap ? 3 : std::max(width_, next_word_size()));
      if (i == gap) {
        text_ += "...";
      } else {
        write(axis + 1);
      }
    }
    text_ += style_.close;
  }

  size_t next_word_size() const { return written_ < words_.size() ? words_[written_].size() : 0; }

  /// Rows end a line, and each higher axis adds an empty one. A row wraps with room left for the closing brackets.
  void separate(int axis, size_t next_size) {
    const auto needed = static_cast<int64_t>(text_.size() - line_start_ + 1 + next_size) + tensor_.rank();
    const bool wraps = style_.line_width > 0 && needed > style_.line_width;
    const int line_ends = std::max(tensor_.rank() - 1 - axis, wraps ? 1 : 0);
    if (line_ends == 0 || style_.separator != ' ') text_ += style_.separator;
    if (line_ends == 0) return;
    line_start_ = text_.append(line_ends, '\n').size();
    text_.append(axis + 1, ' ');
  }

  TensorView tensor_;
  Style style_;
  std::vector<std::string> words_;  // of the elements that are shown
  size_t width_ = 0;
  size_t written_ = 0;
  size_t line_start_ = 0;
  std::string text_;
};

Value print_as(const Node& node, Value x, const std::string& title) {
  Attributes attributes = node.attributes({"title"});
  attributes.emplace_back("title", title);
  return emit("ai.graphcore.PrintTensor", {x}, attributes);
}

/// Takes the tensor's name before a rewrite can lose it.
Values give_title(Rule& r) {
  if (!r.attribute<std::string_view>("title").empty()) return {};
  const std::string name(r.input(0).name());
  return print_as(r, r.input(0), name.empty() ? "tensor" : name);
}

void print_gradient(Gradient& g) {
  const Value dy = g.output_grad(0);
  g.set(0, g.attribute<bool>("print_gradient") ? print_as(g, dy, g.attribute<std::string>("title") + "_gradient") : dy);
}

Run prepare_print(Prepare& p) {
  p.view(0, 0);
  return [style = Style(p)](Call& call) {
    const TensorView x = call.input(0);
    const std::string lines = text(call.attribute<std::string_view>("title"), ": ", x.dtype(), x.dims(), "\n",
                                   Printer(x, style).text(), "\n");
    std::fwrite(lines.data(), 1, lines.size(), stderr);
  };
}

}  // namespace

TENON_OPS(pack) {
  constexpr TypeSet printable = numbers | DType::boolean;
  graphcore_unary(pack, "PrintTensor", printable, "x, which it prints on stderr, as it does the gradient.")
      .attribute("print_gradient", 1)
      .attribute("title", "")
      .attribute("summariseThreshold", 1000)
      .attribute("edgeItems", 3)
      .attribute("maxLineWidth", 75)
      .attribute("digits", 8)
      .attribute("floatFormat", 0)
      .attribute("separator", int{' '})
      .attribute("openBracket", int{'['})
      .attribute("closeBracket", int{']'})
      .traits(trait::side_effect | trait::identity)
      .simplify(give_title)
      .shape([](Infer& c) {
        const Style checked(c);
        like_input(c);
      })
      .gradient(print_gradient)
      .expansion([](Rule& r) {
        log_warning(
            text("standard ONNX cannot print, so PrintTensor '", r.attribute<std::string>("title"), "' is left out"));
        return r.input(0);
      })
      .kernel(printable, prepare_print);
}

}  // namespace tenon
