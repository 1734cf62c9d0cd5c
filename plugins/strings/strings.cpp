// Comparing, joining, splitting and normalizing strings.
#include <utf8proc.h>

#include <unordered_set>

#include "plugins/strings/pieces.hpp"

namespace tenon {
namespace {

/// Calls f(a, b) for the broadcast elements of the two inputs, in order.
template <class F>
void for_string_pairs(const Call& call, const F& f) {
  const Shape shape = call.output(0).shape();
  const TensorView a = call.input(0);
  const TensorView b = call.input(1);
  const Walk<2> walk(shape, {broadcast_strides(a.shape(), shape), broadcast_strides(b.shape(), shape)});
  walk.runs(0, walk.count(), [&](const Walk<2>::Offsets& at, int64_t length) {
    for (int64_t i = 0; i < length; ++i) {
      f(a.string(at[0] + i * walk.inner_stride(0)), b.string(at[1] + i * walk.inner_stride(1)));
    }
  });
}

void run_equal(Call& call) {
  bool* y = call.out<bool>(0);
  for_string_pairs(call, [&](std::string_view a, std::string_view b) { *y++ = a == b; });
}

void run_concat(Call& call) {
  Strings joined;
  for_string_pairs(call, [&](std::string_view a, std::string_view b) { joined.emplace_back(a).append(b); });
  call.set_output(0, Handle::strings(call.output(0).shape(), joined));
}

/// As Python's str.split has it.
bool is_space(int32_t code) {
  const utf8proc_property_t& property = *utf8proc_get_property(code);
  return property.category == UTF8PROC_CATEGORY_ZS || property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_B || property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

/// Takes the characters from the front for as long as they are spaces, or are not.
std::string_view take_run(std::string_view& rest, bool spaces) {
  const std::string_view whole = rest;
  while (!rest.empty() && is_space(Character(rest).code) == spaces) rest.remove_prefix(Character(rest).length);
  return whole.substr(0, whole.size() - rest.size());
}

/// A negative limit is none.
Pieces split_at_spaces(std::string_view rest, int64_t limit) {
  Pieces pieces;
  for (take_run(rest, true); !rest.empty(); take_run(rest, true)) {
    pieces.push_back(std::ssize(pieces) == limit ? std::exchange(rest, {}) : take_run(rest, false));
  }
  return pieces;
}

Pieces split_at(std::string_view rest, std::string_view delimiter, int64_t limit) {
  Pieces pieces;
  for (size_t at = 0; std::ssize(pieces) != limit && (at = rest.find(delimiter)) != std::string_view::npos;) {
    pieces.push_back(rest.substr(0, at));
    rest.remove_prefix(at + delimiter.size());
  }
  pieces.push_back(rest);
  return pieces;
}

void run_split(Call& call) {
  const auto delimiter = call.attribute_or<std::string_view>("delimiter", "");
  const auto limit = call.attribute_or<int64_t>("maxsplit", -1);
  std::vector<Pieces> rows(call.input(0).count());
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const std::string_view whole = call.input(0).string(i);
    rows[i] = delimiter.empty() ? split_at_spaces(whole, limit) : split_at(whole, delimiter, limit);
    call.out<int64_t>(1)[i] = std::ssize(rows[i]);
  }
  set_pieces(call, rows, "");
}

/// Character by character, so the length in characters stays.
std::string with_case(std::string_view rest, int32_t (*change)(int32_t)) {
  std::string changed;
  changed.reserve(rest.size());
  while (!rest.empty()) {
    const Character character(rest);
    uint8_t bytes[4];
    changed.append(reinterpret_cast<const char*>(bytes), utf8proc_encode_char(change(character.code), bytes));
    rest.remove_prefix(character.length);
  }
  return changed;
}

void infer_normalizer(Infer& c) {
  const auto locale = c.attribute_or<std::string_view>("locale", "");
  require(!locale.starts_with("tr") && !locale.starts_with("az"), "the locale '", locale,
          "' has cases of its own, which are not supported");
  Dims dims = c.input(0).dims();
  require(dims.size() == 1 || (dims.size() == 2 && !differs(dims[0], 1)), "X has the shape ", dims,
          ", but [C] or [1, C] is expected");
  dims[-1] = Dim();
  c.set(0, dims);
}

Run prepare_normalizer(Prepare& p) {
  const auto comparable = [keeps_case = p.attribute<bool>("is_case_sensitive")](std::string_view word) {
    return keeps_case ? std::string(word) : with_case(word, utf8proc_tolower);
  };
  const auto& stopwords = p.shared("stopwords", [&] {
    std::unordered_set<std::string> words;
    for (const std::string& word : p.attribute_or("stopwords", Strings())) words.insert(comparable(word));
    return words;
  });
  const auto action = p.attribute<std::string_view>("case_change_action");
  const auto change = action == "LOWER" ? utf8proc_tolower : action == "UPPER" ? utf8proc_toupper : nullptr;
  return [&stopwords, comparable, change](Call& call) {
    Strings kept;
    for (int64_t i = 0; i < call.input(0).count(); ++i) {
      const std::string_view word = call.input(0).string(i);
      if (!stopwords.empty() && stopwords.contains(comparable(word))) continue;
      kept.push_back(change != nullptr ? with_case(word, change) : std::string(word));
    }
    if (kept.empty() && call.input(0).count() > 0) kept.emplace_back();
    Shape shape = call.input(0).shape();
    shape[-1] = std::ssize(kept);
    call.set_output(0, Handle::strings(shape, kept));
  };
}

}  // namespace

TENON_OPS(pack) {
  pack.extend("", "Equal", onnx_opset).kernel(DType::string, run_equal).example("string[2, 3], string[3]");

  pack.op("StringConcat", 20)
      .doc("X followed by Y.")
      .input("X", DType::string, param::broadcasts)
      .input("Y", DType::string, param::broadcasts)
      .output("Z", DType::string)
      .shape(broadcast_inputs)
      .kernel(DType::string, run_concat);

  pack.op("StringSplit", 20)
      .doc("The parts between delimiters, or else between runs of spaces, and their number.")
      .input("X", DType::string)
      .output("Y", DType::string)
      .output("Z", DType::int64)
      .optional<std::string>("delimiter")
      .optional<int64_t>("maxsplit")
      .shape([](Infer& c) {
        infer_pieces(c);
        c.set(1, c.input(0).dims());
      })
      .kernel(DType::string, run_split);

  pack.op("StringNormalizer", 10)
      .doc("Drops the elements that are stop words, and changes the case of the others.")
      .input("X", DType::string)
      .output("Y", DType::string)
      .choice("case_change_action", {"NONE", "LOWER", "UPPER"})
      .attribute("is_case_sensitive", 0)
      .optional<std::string>("locale")
      .optional<Strings>("stopwords")
      .shape(infer_normalizer)
      .kernel(DType::string, prepare_normalizer)
      .example(R"([7] <case_change_action = "UPPER", stopwords = ["a"]>)");
}

}  // namespace tenon
