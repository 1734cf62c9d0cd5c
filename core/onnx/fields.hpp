// Parts of ONNX's messages that differ between versions of its library and of the format.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>

#include <string>
#include <vector>

namespace tenon {

// Fields that are newer than the oldest ONNX library that this builds with.
inline constexpr int node_overload = 8;
inline constexpr int function_attribute_defaults = 11;
inline constexpr int function_overload = 13;
inline constexpr int value_info_metadata = 4;
inline constexpr int graph_metadata = 16;

/// The contents of a string or message field, whether or not the library knows it.
inline std::vector<std::string> field_by_number(const google::protobuf::Message& message, int number) {
  google::protobuf::UnknownFieldSet fields;
  fields.ParseFromString(message.SerializeAsString());
  std::vector<std::string> contents;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      contents.emplace_back(field.length_delimited());
    }
  }
  return contents;
}

inline std::string domain_name(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

}  // namespace tenon
