#include "core/builder/attributes.hpp"

#include "core/onnx/importers.hpp"

namespace tenon::building {
namespace {

bool is_list(int32_t type) {
  return type == TENON_ATTRIBUTE_INTS || type == TENON_ATTRIBUTE_FLOATS || type == TENON_ATTRIBUTE_STRINGS;
}

/// Any value but a graph. Integers become floats and an empty list changes its type, if that is `wanted`.
ir::Attribute convert_value(const NodeAttribute& given, int32_t wanted) {
  // By position in NodeAttribute::Value.
  constexpr int32_t types[] = {TENON_ATTRIBUTE_INT,    TENON_ATTRIBUTE_FLOAT,  TENON_ATTRIBUTE_STRING,
                               TENON_ATTRIBUTE_INTS,   TENON_ATTRIBUTE_FLOATS, TENON_ATTRIBUTE_STRINGS,
                               TENON_ATTRIBUTE_TENSOR, TENON_ATTRIBUTE_GRAPH};
  ir::Attribute made{given.name, types[given.value.index()]};
  if (const auto* number = std::get_if<int64_t>(&given.value)) made.ints = {*number};
  if (const auto* number = std::get_if<double>(&given.value)) made.floats = {*number};
  if (const auto* chars = std::get_if<std::string>(&given.value)) made.chars = *chars;
  if (const auto* items = std::get_if<Ints>(&given.value)) made.ints = *items;
  if (const auto* items = std::get_if<std::vector<double>>(&given.value)) made.floats = *items;
  if (const auto* items = std::get_if<Builder::Names>(&given.value)) {
    for (const std::string& item : *items) made.add_string(item);
  }
  if (const auto* tensor = std::get_if<Tensor>(&given.value)) {
    const bool has_data = tensor->has_shape() && (tensor->has_value() || tensor->count() == 0);
    made.tensor = std::make_shared<Tensor>(has_data ? tensor->clone() : *tensor);
    if (!has_data || wanted == TENON_ATTRIBUTE_TYPE) made.type = TENON_ATTRIBUTE_TYPE;
  }

  if ((made.type == TENON_ATTRIBUTE_INT && wanted == TENON_ATTRIBUTE_FLOAT) ||
      (made.type == TENON_ATTRIBUTE_INTS && wanted == TENON_ATTRIBUTE_FLOATS)) {
    made = {.name = made.name, .type = wanted, .floats = {made.ints.begin(), made.ints.end()}};
  }
  const bool is_empty = made.ints.empty() && made.floats.empty() && made.chars.empty();
  if (is_empty && is_list(made.type) && is_list(wanted)) made.type = wanted;
  for (double& number : made.floats) number = static_cast<float>(number);  // as a file will have it
  return made;
}

/// 0 if there is no such op or attribute.
int32_t declared_type(const OpEntry* op, const std::string& attribute) {
  const AttributeSchema* schema = op != nullptr ? op->attribute(attribute) : nullptr;
  return schema != nullptr ? schema->value.type : 0;
}

int64_t position_of(const std::string& word, const TenonAnnotation& known) {
  std::vector<std::string> words;
  for (const char* const* each = known.words; *each != nullptr; ++each) {
    if (lowercase(*each) == lowercase(word)) return each - known.words;
    words.emplace_back(*each);
  }
  fail(known.short_name, " is '", word, "', but one of ", join(words), " is expected");
}

std::vector<std::string> ops_that_declare(const char* attribute, const Registry& registry) {
  std::vector<std::string> names;
  for (const auto& [name, versions] : registry.ops()) {
    if (versions.rbegin()->second.attribute(attribute) != nullptr) names.push_back(name);
  }
  return names;
}

ir::Attribute convert_known(const NodeAttribute& given, const TenonAnnotation& known, const OpEntry* op,
                            const Registry& registry) {
  const AttributeSchema* declared = op != nullptr ? op->attribute(known.name) : nullptr;
  if (op != nullptr && known.only_if_declared != 0 && declared == nullptr) {
    fail(known.short_name, " is only for ", join(ops_that_declare(known.name, registry)), ", but the node is a ",
         op->op_type);
  }
  ir::Attribute made = convert_value(given, known.type);
  // An op that stands for several may declare a list, with an entry for each.
  const int32_t wanted = declared != nullptr && is_list(made.type) ? declared->value.type : known.type;
  if (wanted != known.type) made = convert_value(given, wanted);
  made.name = known.name;
  if (made.type == TENON_ATTRIBUTE_STRING && known.type == TENON_ATTRIBUTE_INT && known.words != nullptr) {
    return ir::Attribute::integer(known.name, position_of(made.chars, known));
  }
  require(made.type == wanted, known.short_name, " has the type ", ir::attribute_type_name(made.type), ", but ",
          ir::attribute_type_name(wanted), " is expected");
  if (made.type == TENON_ATTRIBUTE_STRING && known.words != nullptr) {
    made.chars = known.words[position_of(made.chars, known)];
  }
  if (made.type == TENON_ATTRIBUTE_STRINGS && known.words != nullptr) {
    for (const std::string& word : made.strings()) position_of(word, known);
  }
  std::vector<double> numbers = made.floats;
  numbers.insert(numbers.end(), made.ints.begin(), made.ints.end());
  for (const double number : numbers) {
    const std::string lower = known.least > 0 ? "above 0" : text("at least ", known.least);
    require(number >= known.least, known.short_name, " is ", number, ", but must be ", lower);
    require(number <= known.most, known.short_name, " is ", number, ", but must be at most ", known.most);
  }
  return made;
}

}  // namespace

ir::Attribute convert_annotation(const NodeAttribute& given, const OpEntry* op, const Registry& registry) {
  std::vector<std::string> keys;
  for (const TenonImporter* importer : importers_of(registry.used())) {
    for (const auto* entry = importer->annotations; entry != nullptr && *entry != nullptr; ++entry) {
      const TenonAnnotation& known = **entry;
      if (given.name == known.short_name || given.name == known.name) return convert_known(given, known, op, registry);
      keys.emplace_back(known.short_name);
    }
  }
  if (!given.name.starts_with("__")) fail("there is no annotation '", given.name, "'", suggest(given.name, keys));
  require(!std::holds_alternative<Builder>(given.value), "the annotation '", given.name, "' cannot be a graph");
  return convert_value(given, declared_type(op, given.name));
}

ir::Attribute convert_attribute(const NodeAttribute& given, const OpEntry* op, const Draft& draft, const Block& user) {
  if (given.name.starts_with("__")) return convert_annotation(given, op, draft.registry());
  ir::Attribute made = convert_value(given, declared_type(op, given.name));
  if (const auto* subgraph = std::get_if<Builder>(&given.value)) {
    made.body =
        within([&] { return text("the attribute '", given.name, "'"); }, [&] { return draft.body(*subgraph, user); });
  }
  return made;
}

NodeAttribute to_node_attribute(const ir::Attribute& attribute) {
  switch (attribute.type) {
    case TENON_ATTRIBUTE_INT: return {attribute.name, attribute.ints[0]};
    case TENON_ATTRIBUTE_FLOAT: return {attribute.name, attribute.floats[0]};
    case TENON_ATTRIBUTE_STRING: return {attribute.name, attribute.chars};
    case TENON_ATTRIBUTE_INTS: return {attribute.name, attribute.ints};
    case TENON_ATTRIBUTE_FLOATS: return {attribute.name, attribute.floats};
    case TENON_ATTRIBUTE_STRINGS: return {attribute.name, attribute.strings()};
    case TENON_ATTRIBUTE_TENSOR: return {attribute.name, attribute.tensor->clone()};
    case TENON_ATTRIBUTE_TYPE: return {attribute.name, *attribute.tensor};
    default: fail("the attribute '", attribute.name, "' is a graph, which cannot be read back");
  }
}

void put(std::vector<ir::Attribute>& attributes, ir::Attribute attribute) {
  const auto found =
      std::find_if(attributes.begin(), attributes.end(), [&](auto& other) { return other.name == attribute.name; });
  ir::Attribute& slot = found != attributes.end() ? *found : attributes.emplace_back();
  slot = std::move(attribute);
}

}  // namespace tenon::building
