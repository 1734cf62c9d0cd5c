// Looking categories up: labels, one-hot vectors, and maps from classes to scores.
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "plugins/ml/rules.hpp"

namespace tenon {
namespace {

constexpr TypeSet label_types = feature_types | DType::int16 | DType::string;

/// Integers that are equal where the numbers are. So are all NaNs.
Ints number_codes(TensorView x) {
  if (!floats.contains(x.dtype())) return x.ints();
  Ints codes;
  for (const double number : x.to_vector<double>()) {
    codes.push_back(std::isnan(number) ? -1 : number == 0 ? 0 : bit_cast<int64_t>(number));
  }
  return codes;
}

/// Finds elements in a list. Of two equal keys, the later counts.
class KeyIndex {
 public:
  explicit KeyIndex(Handle keys) : keys_(std::move(keys)) {
    const Ints codes = keys_.dtype() == DType::string ? Ints() : number_codes(keys_);
    for (int64_t i = 0; i < keys_.count(); ++i) (codes.empty() ? words_[keys_.string(i)] : codes_[codes[i]]) = i;
  }

  /// -1 for an element that is no key.
  Ints positions(TensorView x) const {
    const auto find = [](const auto& table, auto key) {
      const auto found = table.find(key);
      return found != table.end() ? found->second : -1;
    };
    const bool has_words = x.dtype() == DType::string;
    Ints found = has_words ? Ints(x.count()) : number_codes(x);
    for (int64_t i = 0; i < x.count(); ++i) found[i] = has_words ? find(words_, x.string(i)) : find(codes_, found[i]);
    return found;
  }

 private:
  Handle keys_;
  std::unordered_map<std::string_view, int64_t> words_;  // points into keys_
  std::unordered_map<int64_t, int64_t> codes_;
};

template <class T>
Handle vector_of(DType dtype, const std::vector<T>& items) {
  Handle made = Handle::allocate(dtype, {std::ssize(items)});
  store_as(dtype, items.data(), made.count(), made.raw());
  return made;
}

Handle vector_of(const Strings& items) { return Handle::strings({std::ssize(items)}, items); }

/// The type of the one attribute that is given among `stem`_strings, `stem`_int64s, `stem`_floats and `stem`_tensor.
DType listed_type(const AttributeReader& node, const std::string& stem) {
  std::vector<DType> given;
  if (node.has_attribute((stem + "_strings").c_str())) given.push_back(DType::string);
  if (node.has_attribute((stem + "_int64s").c_str())) given.push_back(DType::int64);
  if (node.has_attribute((stem + "_floats").c_str())) given.push_back(DType::float32);
  const std::string tensor = stem + "_tensor";
  if (node.has_attribute(tensor.c_str())) given.push_back(node.attribute<TensorView>(tensor.c_str()).dtype());
  require(given.size() == 1, "exactly one attribute must give the ", stem, ", but ", given.size(), " do");
  require(label_types.contains(given[0]), "the ", stem, " are ", given[0], ", but one of ", label_types,
          " is expected");
  return given[0];
}

Handle listed(const AttributeReader& node, const std::string& stem) {
  const DType dtype = listed_type(node, stem);
  const std::string tensor = stem + "_tensor";
  if (node.has_attribute(tensor.c_str())) return Handle::retain(node.attribute<TensorView>(tensor.c_str()));
  if (dtype == DType::string) return vector_of(node.attribute<Strings>((stem + "_strings").c_str()));
  if (dtype == DType::int64) return vector_of(dtype, node.attribute<Ints>((stem + "_int64s").c_str()));
  return vector_of(dtype, node.attribute<Floats>((stem + "_floats").c_str()));
}

Handle default_label(const AttributeReader& node, DType dtype) {
  if (node.has_attribute("default_tensor")) {
    const auto given = node.attribute<TensorView>("default_tensor");
    require(given.dtype() == dtype && given.count() == 1, "default_tensor is ", given.dtype(), given.dims(),
            ", but one element of ", dtype, " is expected");
    return Handle::retain(given);
  }
  if (dtype == DType::string) return vector_of({node.attribute<std::string>("default_string")});
  if (floats.contains(dtype)) return vector_of(dtype, Floats{node.attribute<double>("default_float")});
  return vector_of(dtype, Ints{node.attribute<int64_t>("default_int64")});
}

void infer_label_encoder(Infer& c) {
  const DType keys = listed_type(c, "keys");
  require(keys == c.input(0).dtype(), "the keys are ", keys, ", but X is ", c.input(0).dtype());
  c.set_dtype(0, listed_type(c, "values"));
  like_input(c);
}

struct LabelTable {
  KeyIndex keys;
  Handle values;
  Handle fallback;
};

Run prepare_label_encoder(Prepare& p) {
  const LabelTable& table = p.shared("table", [&] {
    const Handle keys = listed(p, "keys");
    const Handle values = listed(p, "values");
    require(keys.count() == values.count(), "there are ", keys.count(), " keys, but ", values.count(), " values");
    return LabelTable{KeyIndex(keys), values, default_label(p, values.dtype())};
  });
  return [&table, size = size_of(table.values.dtype())](Call& call) {
    std::byte* y = call.output(0).raw();
    for (const int64_t position : table.keys.positions(call.input(0))) {
      y = std::copy_n(position < 0 ? table.fallback.raw() : table.values.raw() + position * size, size, y);
    }
  };
}

/// From words to codes, or back.
Value translate(const Rule& r, const Strings& words, const Ints& codes) {
  const bool from_words = r.input(0).dtype() == DType::string;
  return emit("ai.onnx.ml.LabelEncoder", r.inputs(),
              {{from_words ? "keys_strings" : "values_strings", words},
               {from_words ? "values_int64s" : "keys_int64s", codes},
               {"default_string", r.attribute<std::string_view>("default_string")},
               {"default_int64", r.attribute<int64_t>("default_int64")}});
}

Values expand_class_list(Rule& r) {
  const auto words = r.attribute<Strings>("classes_strings");
  Ints positions(words.size());
  std::iota(positions.begin(), positions.end(), 0);
  return translate(r, words, positions);
}

Values expand_category_mapper(Rule& r) {
  return translate(r, r.attribute<Strings>("cats_strings"), r.attribute<Ints>("cats_int64s"));
}

Values categories_as_integers(Rule& r) {
  if ((DType::int64 | DType::string).contains(r.input(0).dtype())) return {};
  return emit("ai.onnx.ml.OneHotEncoder", {cast(r.input(0), DType::int64)}, r.attributes());
}

void infer_one_hot_encoder(Infer& c) {
  const Handle categories = listed(c, "cats");
  require(categories.dtype() == c.input(0).dtype(), "the categories are ", categories.dtype(), ", but X is ",
          c.input(0).dtype());
  c.set(0, c.input(0).dims().append({categories.count()}));
}

Run prepare_one_hot_encoder(Prepare& p) {
  const KeyIndex& categories = p.shared("categories", [&] { return KeyIndex(listed(p, "cats")); });
  return [&categories, allows_unknown = p.attribute<bool>("zeros")](Call& call) {
    const TensorView x = call.input(0);
    const Ints positions = categories.positions(x);
    const int64_t width = call.output(0).size(-1);
    std::fill_n(call.out<float>(0), call.output(0).count(), 0.0F);
    for (int64_t i = 0; i < x.count(); ++i) {
      if (positions[i] >= 0) {
        call.out<float>(0)[i * width + positions[i]] = 1;
      } else if (!allows_unknown) {
        fail("the category '", x.dtype() == DType::string ? text(x.string(i)) : text(x.data<int64_t>()[i]),
             "' is not known");
      }
    }
  };
}

Values scores_as_rows(Rule& r) {
  if (r.input(0).has_rank() && r.input(0).rank() == 2) return {};
  return emit("ai.onnx.ml.ZipMap", {feature_rows(r.input(0), DType::float32)}, r.attributes());
}

void infer_zip_map(Infer& c) {
  const Handle keys = class_labels(c, "classlabels_int64s");
  c.set_type(0, {.dtype = DType::float32, .sequence = true, .keys = keys.dtype()});
  c.expect(0, "X", {Dim(), keys.count()});
}

Run prepare_zip_map(Prepare& p) {
  return [keys = class_labels(p, "classlabels_int64s")](Call& call) {
    call.set_output(0, Handle::maps(keys, call.input(0)));
  };
}

Op translation(const Op& op, TypeSet types) {
  return op.type("T1", types)
      .input("X", "T1")
      .output("Y", types)
      .attribute("default_string", "_Unused")
      .attribute("default_int64", -1);
}

}  // namespace

TENON_OPS(pack) {
  const TypeSet words_or_codes = DType::string | DType::int64;
  translation(ml_op(pack, "LabelEncoder"), words_or_codes)
      .doc("Replaces each string by its position in a list, or each position by its string.")
      .required<Strings>("classes_strings")
      .expansion(expand_class_list);
  translation(ml_op(pack, "LabelEncoder", 2), label_types)
      .doc("Replaces each key by its value, and anything else by the default.")
      .optional<Strings>("keys_strings")
      .optional<Ints>("keys_int64s")
      .optional<Floats>("keys_floats")
      .optional<TensorView>("keys_tensor")
      .optional<Strings>("values_strings")
      .optional<Ints>("values_int64s")
      .optional<Floats>("values_floats")
      .optional<TensorView>("values_tensor")
      .attribute("default_float", -0.0F)
      .optional<TensorView>("default_tensor")
      .shape(infer_label_encoder)
      .kernel(label_types, prepare_label_encoder)
      .example("int64[2, 3] in 0..3 <keys_int64s = [1, 2], values_floats = [0.5, 7.0]>");

  translation(ml_op(pack, "CategoryMapper"), words_or_codes)
      .doc("Replaces each string by its integer, or each integer by its string.")
      .required<Strings>("cats_strings")
      .required<Ints>("cats_int64s")
      .expansion(expand_category_mapper);

  ml_op(pack, "OneHotEncoder")
      .doc("Adds an axis that is 1 at each element's category, and elsewhere 0.")
      .type("T", feature_types | DType::string)
      .input("X", "T")
      .output("Y", DType::float32)
      .optional<Strings>("cats_strings")
      .optional<Ints>("cats_int64s")
      .attribute("zeros", 1)
      .simplify(categories_as_integers)
      .shape(infer_one_hot_encoder)
      .kernel(words_or_codes, prepare_one_hot_encoder)
      .example("int64[2, 3] in 0..3 <cats_int64s = [2, 0, 1]>");

  with_class_labels(ml_op(pack, "ZipMap"), "classlabels_int64s")
      .doc("For each row, a map from the classes to their scores.")
      .input("X", DType::float32)
      .output("Z", DType::float32, param::sequence)
      .simplify(scores_as_rows)
      .shape(infer_zip_map)
      .kernel(DType::float32, prepare_zip_map)
      .example("[3, 2] <classlabels_int64s = [4, 7]>");
}

}  // namespace tenon
