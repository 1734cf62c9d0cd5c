#include "frontend/text/parts.hpp"

namespace tenon::language {

std::vector<Setting> steps_of(const Setting& part, std::string_view key) {
  if (!part) return {};
  if (field(part, "type").as_string() != "Sequence") return {part};
  std::vector<Setting> steps;
  for (const Setting& member : field(part, key).as_list()) {
    for (Setting& step : steps_of(member, key)) steps.push_back(std::move(step));
  }
  return steps;
}

const Setting& field(const Setting& part, std::string_view key) {
  if (!part[key]) part.refuse(text("'", key, "' is missing"));
  return part[key];
}

bool flag_or(const Setting& flag, bool otherwise) { return flag ? flag.as_boolean() : otherwise; }

std::string string_or(const Setting& string, std::string_view otherwise) {
  return string ? string.as_string() : std::string(otherwise);
}

void refuse_type(const Setting& part) { part.refuse("the type '" + part["type"].as_string() + "' is not supported"); }

std::string prepend_scheme(const Setting& metaspace) {
  if (!flag_or(metaspace["add_prefix_space"], true)) return "never";
  std::string scheme = string_or(metaspace["prepend_scheme"], string_or(metaspace["prepend"], "always"));
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    metaspace.refuse("the prepend_scheme '" + scheme + "' is not supported");
  }
  return scheme;
}

}  // namespace tenon::language
