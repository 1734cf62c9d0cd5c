#include "core/graph/attribute.hpp"

#include <cstring>

namespace tenon::ir {

Attribute Attribute::from_abi(const TenonAttribute& given) {
  Attribute made{given.name, given.type};
  if (given.data == nullptr) return made;
  const auto* chars = static_cast<const char*>(given.data);
  switch (given.type) {
    case TENON_ATTRIBUTE_INT:
    case TENON_ATTRIBUTE_INTS: {
      const auto* first = static_cast<const int64_t*>(given.data);
      made.ints.assign(first, first + (given.type == TENON_ATTRIBUTE_INT ? 1 : given.count));
      break;
    }
    case TENON_ATTRIBUTE_FLOAT:
    case TENON_ATTRIBUTE_FLOATS: {
      const auto* first = static_cast<const double*>(given.data);
      made.floats.assign(first, first + (given.type == TENON_ATTRIBUTE_FLOAT ? 1 : given.count));
      break;
    }
    case TENON_ATTRIBUTE_STRING: made.chars = chars; break;
    case TENON_ATTRIBUTE_STRINGS:
      for (int64_t i = 0; i < given.count; ++i) made.add_string(chars + made.chars.size());
      break;
    case TENON_ATTRIBUTE_TENSOR:
    case TENON_ATTRIBUTE_TYPE: {
      const auto& described = *static_cast<const TenonTensor*>(given.data);
      Tensor tensor = Tensor::of_type(described);
      tensor.bind(described.data);
      made.tensor = std::make_shared<Tensor>(given.type == TENON_ATTRIBUTE_TENSOR ? tensor.clone() : tensor);
      break;
    }
    case TENON_ATTRIBUTE_GRAPH: made.body = *static_cast<const Body*>(static_cast<const TenonBody*>(given.data)); break;
    default: fail("the attribute '", made.name, "' has the unknown type ", given.type);
  }
  return made;
}

Attribute Attribute::integer(std::string name, int64_t number) {
  return {std::move(name), TENON_ATTRIBUTE_INT, {number}};
}

void Attribute::to_abi(TenonAttribute& out) const {
  out.type = type;
  out.name = name.c_str();
  out.count = 1;
  out.data = chars.c_str();  // not null, even for an empty list
  if (type == TENON_ATTRIBUTE_INTS) out.count = std::ssize(ints);
  if (type == TENON_ATTRIBUTE_FLOATS) out.count = std::ssize(floats);
  if (type == TENON_ATTRIBUTE_STRINGS) out.count = std::count(chars.begin(), chars.end(), '\0');
  if (!ints.empty()) out.data = ints.data();
  if (!floats.empty()) out.data = floats.data();
  if (tensor) out.data = tensor->abi();
  if (body.graph) out.data = static_cast<const TenonBody*>(&body);
}

std::vector<std::string> Attribute::strings() const {
  std::vector<std::string> items;
  for (size_t at = 0; at < chars.size();) at += items.emplace_back(chars.c_str() + at).size() + 1;
  return items;
}

void Attribute::add_string(std::string_view item) {
  require(item.find('\0') == std::string_view::npos, "the attribute '", name, "' has a NUL character in a string");
  chars.append(item).push_back('\0');
}

bool operator==(const Attribute& a, const Attribute& b) {
  const auto same_bits = [](double x, double y) { return bit_cast<uint64_t>(x) == bit_cast<uint64_t>(y); };
  const auto same_tensor = [](const Tensor& x, const Tensor& y) {
    return x.has_value() && y.has_value() && x.dtype() == y.dtype() && x.shape() == y.shape() &&
           std::memcmp(x.raw(), y.raw(), x.bytes()) == 0;
  };
  return a.name == b.name && a.type == b.type && a.ints == b.ints && a.chars == b.chars &&
         std::equal(a.floats.begin(), a.floats.end(), b.floats.begin(), b.floats.end(), same_bits) &&
         (a.tensor == b.tensor || same_tensor(*a.tensor, *b.tensor)) && a.body.graph == b.body.graph &&
         a.body.captured == b.body.captured;
}

const char* attribute_type_name(int32_t type) {
  switch (type) {
    case TENON_ATTRIBUTE_FLOAT: return "float";
    case TENON_ATTRIBUTE_INT: return "int";
    case TENON_ATTRIBUTE_STRING: return "string";
    case TENON_ATTRIBUTE_TENSOR: return "tensor";
    case TENON_ATTRIBUTE_GRAPH: return "graph";
    case TENON_ATTRIBUTE_FLOATS: return "floats";
    case TENON_ATTRIBUTE_INTS: return "ints";
    case TENON_ATTRIBUTE_STRINGS: return "strings";
    case TENON_ATTRIBUTE_TYPE: return "type";
    default: return "unknown";
  }
}

std::string to_text(const Attribute& attribute) {
  switch (attribute.type) {
    case TENON_ATTRIBUTE_FLOAT: return join(attribute.floats);
    case TENON_ATTRIBUTE_INT: return join(attribute.ints);
    case TENON_ATTRIBUTE_STRING: return attribute.chars;
    case TENON_ATTRIBUTE_FLOATS: return text(attribute.floats);
    case TENON_ATTRIBUTE_INTS: return text(attribute.ints);
    case TENON_ATTRIBUTE_STRINGS: return text(attribute.strings());
    default: return attribute.tensor ? text(*attribute.tensor) : attribute_type_name(attribute.type);
  }
}

}  // namespace tenon::ir
