// Parts of ONNX's messages that differ between versions of its library and of the format.
#pragma once

#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>
#include <onnx/onnx_pb.h>

#include <map>
#include <string>
#include <vector>

namespace tenon {

// Fields that are newer than the oldest ONNX library that this builds with.
inline constexpr int node_overload = 8;
inline constexpr int function_attribute_defaults = 11;
inline constexpr int function_overload = 13;
inline constexpr int value_info_metadata = 4;
inline constexpr int graph_metadata = 16;
inline constexpr int node_metadata_field = 9;

/// The contents of a string or message field of a serialized message, whether or not the library knows it.
inline std::vector<std::string> field_by_number(const std::string& message, int number) {
  google::protobuf::UnknownFieldSet fields;
  fields.ParseFromString(message);
  std::vector<std::string> contents;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      contents.emplace_back(field.length_delimited());
    }
  }
  return contents;
}

inline std::vector<std::string> field_by_number(const google::protobuf::Message& message, int number) {
  return field_by_number(message.SerializeAsString(), number);
}

using Metadata = std::map<std::string, std::string>;

inline Metadata read_metadata(const std::string& message, int field) {
  Metadata metadata;
  for (const std::string& bytes : field_by_number(message, field)) {
    onnx::StringStringEntryProto entry;
    if (entry.ParseFromString(bytes)) metadata[entry.key()] = entry.value();
  }
  return metadata;
}

inline std::string domain_name(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

}  // namespace tenon
