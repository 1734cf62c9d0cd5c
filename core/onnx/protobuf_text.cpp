#include "core/onnx/protobuf_text.hpp"

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <memory>

#include "core/onnx/fields.hpp"
#include "core/onnx/functions.hpp"
#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

namespace protobuf = google::protobuf;

struct NewerField {
  const char* message;
  const char* name;
  int number;
  const char* item_type;  ///< of a repeated message; null for one string
};

constexpr NewerField newer_fields[] = {
    {"NodeProto", "overload", node_overload, nullptr},
    {"NodeProto", "metadata_props", 9, "StringStringEntryProto"},
    {"GraphProto", "metadata_props", graph_metadata, "StringStringEntryProto"},
    {"ValueInfoProto", "metadata_props", value_info_metadata, "StringStringEntryProto"},
    {"TensorProto", "metadata_props", 16, "StringStringEntryProto"},
    {"FunctionProto", "attribute_proto", function_attribute_defaults, "AttributeProto"},
    {"FunctionProto", "value_info", 12, "ValueInfoProto"},
    {"FunctionProto", "overload", function_overload, nullptr},
    {"FunctionProto", "metadata_props", 14, "StringStringEntryProto"},
};

void add_field(const NewerField& newer, protobuf::DescriptorProto& message) {
  using Field = protobuf::FieldDescriptorProto;
  if (std::ranges::find(message.field(), newer.number, &Field::number) != message.field().end()) return;
  Field& field = *message.add_field();
  field.set_name(newer.name);
  field.set_number(newer.number);
  field.set_label(newer.item_type != nullptr ? Field::LABEL_REPEATED : Field::LABEL_OPTIONAL);
  field.set_type(newer.item_type != nullptr ? Field::TYPE_MESSAGE : Field::TYPE_STRING);
  if (newer.item_type != nullptr) field.set_type_name(newer.item_type);
}

/// An empty ModelProto that knows the newer fields.
std::unique_ptr<protobuf::Message> new_model() {
  static protobuf::DescriptorPool pool;
  static protobuf::DynamicMessageFactory factory;
  static const protobuf::Message* const prototype = [] {
    protobuf::FileDescriptorProto file;
    onnx::ModelProto::descriptor()->file()->CopyTo(&file);
    for (protobuf::DescriptorProto& message : *file.mutable_message_type()) {
      for (const NewerField& newer : newer_fields) {
        if (message.name() == newer.message) add_field(newer, message);
      }
    }
    return factory.GetPrototype(pool.BuildFile(file)->FindMessageTypeByName("ModelProto"));
  }();
  return std::unique_ptr<protobuf::Message>(prototype->New());
}

}  // namespace

onnx::ModelProto parse_protobuf_text(const std::string& chars) {
  struct FirstError : protobuf::io::ErrorCollector {
    void AddError(int line, int /*column*/, const std::string& problem) override {
      if (message.empty()) message = text("line ", line + 1, ": ", problem);
    }
    std::string message;
  } error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(4 * max_nesting);
  const std::unique_ptr<protobuf::Message> parsed = new_model();
  const bool is_valid = parser.ParseFromString(chars, parsed.get());
  require(is_valid, "it is not valid protobuf text: ", error.message);
  onnx::ModelProto model;
  require(model.ParseFromString(parsed->SerializeAsString()), "its graphs are nested too deeply");
  return model;
}

std::string print_protobuf_text(const onnx::ModelProto& model) {
  const std::unique_ptr<protobuf::Message> known = new_model();
  require(known->ParseFromString(model.SerializeAsString()), "the model's graphs are nested too deeply");
  const size_t whole = known->ByteSizeLong();
  known->DiscardUnknownFields();
  require(known->ByteSizeLong() == whole,
          "the model has fields that Tenon keeps but has no names for, so it cannot be ",
          "written as protobuf text; save it in the binary form");
  std::string chars;
  protobuf::TextFormat::PrintToString(*known, &chars);
  require(chars.size() <= INT_MAX, "the model's text is over protobuf's limit of 2 GB; save it in the binary form");
  return chars;
}

}  // namespace tenon
