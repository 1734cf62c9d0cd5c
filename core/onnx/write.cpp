// From a graph, source or lowered, to an ONNX file.
#include "core/onnx/write.hpp"

#include <google/protobuf/wire_format_lite.h>

#include <deque>
#include <unordered_set>

#include "core/onnx/protobuf_text.hpp"
#include "core/onnx/tensor_proto.hpp"
#include "tenon/model.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Graph;
using ir::Value;

constexpr size_t most_inline_bytes = size_t{1900} << 20;  // protobuf stops at 2 GB
constexpr size_t least_external_bytes = 1024;             // other runtimes need shapes and axes inline
constexpr size_t external_alignment = 4096;

constexpr const char* too_large = "the model is over protobuf's limit of 2 GB; save it to a file";

/// What precedes so many bytes of a field.
std::string field_header(int number, size_t bytes) {
  using google::protobuf::internal::WireFormatLite;
  using google::protobuf::io::CodedOutputStream;
  uint8_t header[16];
  uint8_t* end = WireFormatLite::WriteTagToArray(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, header);
  return {header, CodedOutputStream::WriteVarint64ToArray(bytes, end)};
}

/// The content of a file of external data.
struct DataFile {
  std::vector<std::string_view> parts;
  size_t bytes = 0;
};

class Writer {
 public:
  /// An initializer goes to the file that `placed` gives it, and otherwise to `data_file`, if that is named.
  explicit Writer(std::string data_file = "", std::map<std::string, std::string> placed = {})
      : data_file_(std::move(data_file)), placed_(std::move(placed)) {}

  onnx::ModelProto write(const ir::Model& model) {
    onnx::ModelProto proto;
    proto.ParseFromString(model.other_fields);
    proto.set_ir_version(model.ir_version);
    for (const auto& [domain, version] : model.opsets) {
      onnx::OperatorSetIdProto& import = *proto.add_opset_import();
      import.set_domain(domain);
      import.set_version(version);
    }
    // The main graph's interface keeps its names, whatever else has them.
    for (const auto* values : {&model.graph->inputs, &model.graph->initializers}) {
      for (const Value* value : *values) name_of(value);
    }
    for (const ir::Output& output : model.graph->outputs) {
      if (taken_.insert(output.name).second) names_.emplace(output.value, output.name);
    }
    write_graph(*model.graph, *proto.mutable_graph(), true);
    require(proto.ByteSizeLong() <= INT_MAX, too_large);
    return proto;
  }

  /// The binary form, in parts that last as long as this and the model. The weights are not copied.
  std::vector<std::string_view> encode(const ir::Model& model) {
    main_graph_ = model.graph.get();
    onnx::ModelProto proto = write(model);
    onnx::GraphProto graph = std::move(*proto.mutable_graph());
    proto.clear_graph();
    const auto tensors = std::move(*graph.mutable_initializer());
    graph.clear_initializer();
    std::vector<std::string_view> parts = {storage_.emplace_back(graph.SerializeAsString())};
    for (const onnx::TensorProto& tensor : tensors) {
      std::string fields = tensor.SerializeAsString();
      const auto left_out = left_out_.find(tensor.name());
      const std::string_view data = left_out != left_out_.end() ? left_out->second : "";
      if (left_out != left_out_.end()) fields += field_header(onnx::TensorProto::kRawDataFieldNumber, data.size());
      const std::string header = field_header(onnx::GraphProto::kInitializerFieldNumber, fields.size() + data.size());
      parts.insert(parts.end(), {storage_.emplace_back(header + fields), data});
    }
    size_t bytes = 0;
    for (const std::string_view part : parts) bytes += part.size();
    const std::string start = proto.SerializeAsString() + field_header(onnx::ModelProto::kGraphFieldNumber, bytes);
    require(start.size() + bytes <= INT_MAX, too_large);
    parts.insert(parts.begin(), storage_.emplace_back(start));
    return parts;
  }

  const std::map<std::string, DataFile>& data_files() const { return files_; }

 private:
  std::string unused_name(const std::string& wanted) {
    const std::string stem = wanted.empty() ? "t" : wanted;
    std::string name = stem;
    while (!taken_.insert(name).second) name = text(stem, "_", ++suffix_);
    return name;
  }

  const std::string& name_of(const Value* value) {
    const auto [slot, is_new] = names_.try_emplace(value);
    if (is_new && value != nullptr) slot->second = unused_name(value->name);
    return slot->second;
  }

  void write_graph(const Graph& graph, onnx::GraphProto& proto, bool is_main) {
    proto.ParseFromString(graph.other_fields);
    proto.set_name(graph.name.empty() ? "graph" : graph.name);
    std::unordered_set<const Value*> stored;
    const auto store = [&](const Value* value) {
      if (value != nullptr && value->is_constant() && stored.insert(value).second) write_initializer(*value, proto);
    };
    std::unordered_set<std::string> declared;
    const auto declare = [&](const std::string& own_name, const std::string& name, const Value& value, auto* info) {
      declared.insert(own_name);
      write_declaration(graph.declaration(own_name), name, value.type, *info);
    };

    for (const Value* input : graph.inputs) declare(input->name, name_of(input), *input, proto.add_input());
    std::for_each(graph.initializers.begin(), graph.initializers.end(), store);
    for (const ir::Node* node : graph.nodes) {
      std::for_each(node->inputs.begin(), node->inputs.end(), store);
      write_node(*node, *proto.add_node());
    }
    std::unordered_set<std::string> listed;
    for (const ir::Output& output : graph.outputs) {
      store(output.value);
      // A body's outputs are distinct values that its own nodes make.
      std::string name = is_main ? output.name : name_of(output.value);
      const bool is_new = listed.insert(name).second;
      if (!is_main && (output.value->producer == nullptr || !is_new)) name = unused_name(name);
      if (name != name_of(output.value) && (is_new || !is_main)) write_alias(name_of(output.value), name, proto);
      declare(output.name, name, *output.value, proto.add_output());
    }

    std::vector<const Value*> inner(graph.initializers.begin(), graph.initializers.end());
    for (const ir::Node* node : graph.nodes) inner.insert(inner.end(), node->outputs.begin(), node->outputs.end());
    for (const Value* value : inner) {
      if (value == nullptr || graph.declaration(value->name) == nullptr || declared.contains(value->name)) continue;
      declare(value->name, name_of(value), *value, proto.add_value_info());
    }
  }

  /// The format has no other way to give a value a second name. This is no role: a model is saved without packs, for
  /// readers that know only ONNX's own op.
  static void write_alias(const std::string& from, const std::string& to, onnx::GraphProto& graph) {
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type("Identity");
    node.add_input(from);
    node.add_output(to);
  }

  static void write_declaration(const ir::Declaration* declared, const std::string& name, const Tensor& inferred,
                                onnx::ValueInfoProto& proto) {
    if (declared != nullptr && !declared->proto.empty()) {
      proto.ParseFromString(declared->proto);
    } else if (declared != nullptr) {
      write_type(declared->type, declared->symbols, *proto.mutable_type());
    } else if (inferred.dtype() != DType::undefined) {
      write_type(inferred, {}, *proto.mutable_type());
    }
    proto.set_name(name);
  }

  void write_initializer(const Value& value, onnx::GraphProto& graph) {
    onnx::TensorProto& proto = *graph.add_initializer();
    proto.set_name(name_of(&value));
    const bool is_placed = placed_.contains(proto.name());
    const bool stays_inside = !is_placed && (data_file_.empty() || value.type.bytes() < least_external_bytes);
    if (value.type.dtype() == DType::string || (stays_inside && value.graph != main_graph_))
      return write_inline(value.type, proto);
    describe_tensor(value.type, proto);
    const std::string_view bytes = raw_bytes(value.type, storage_.emplace_back());
    if (stays_inside) {
      left_out_[proto.name()] = bytes;
      return;
    }

    const std::string& location = is_placed ? placed_.at(proto.name()) : data_file_;
    DataFile& file = files_[location];
    const auto add_entry = [&](const char* key, const std::string& content) {
      onnx::StringStringEntryProto& entry = *proto.add_external_data();
      entry.set_key(key);
      entry.set_value(content);
    };
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    add_entry("location", location);
    add_entry("offset", text(file.bytes));
    add_entry("length", text(bytes.size()));
    file.parts.push_back(bytes);
    file.parts.emplace_back(storage_.emplace_back(is_placed ? 0 : -bytes.size() % external_alignment, '\0'));
    file.bytes += bytes.size() + file.parts.back().size();
  }

  static void write_inline(const Tensor& tensor, onnx::TensorProto& proto) {
    describe_tensor(tensor, proto);
    if (tensor.dtype() == DType::string) {
      for (const std::string_view item : tensor.strings()) proto.add_string_data(std::string(item));
      return;
    }
    std::string storage;
    proto.set_raw_data(std::string(raw_bytes(tensor, storage)));
  }

  void write_node(const ir::Node& node, onnx::NodeProto& proto) {
    proto.ParseFromString(node.other_fields);
    proto.set_op_type(node.op_type);
    proto.set_domain(node.domain);
    // ONNX Runtime wants node names to be unique.
    if (!node.name.empty()) {
      proto.set_name(node_names_.insert(node.name).second ? node.name : text(node.name, "_", ++suffix_));
    }
    for (size_t i = 0; i < node.input_count; ++i) proto.add_input(name_of(node.inputs[i]));
    for (const Value* output : node.outputs) proto.add_output(name_of(output));
    for (const ir::Attribute& attribute : node.attributes) write_attribute(attribute, *proto.add_attribute());
  }

  void write_attribute(const ir::Attribute& attribute, onnx::AttributeProto& proto) {
    proto.set_name(attribute.name);
    proto.set_type(static_cast<onnx::AttributeProto::AttributeType>(attribute.type));
    switch (attribute.type) {
      case TENON_ATTRIBUTE_INT: return proto.set_i(attribute.ints[0]);
      case TENON_ATTRIBUTE_INTS: return proto.mutable_ints()->Add(attribute.ints.begin(), attribute.ints.end());
      case TENON_ATTRIBUTE_FLOAT: return proto.set_f(static_cast<float>(attribute.floats[0]));
      case TENON_ATTRIBUTE_FLOATS: return proto.mutable_floats()->Add(attribute.floats.begin(), attribute.floats.end());
      case TENON_ATTRIBUTE_STRING: return proto.set_s(attribute.chars);
      case TENON_ATTRIBUTE_TYPE: return write_type(*attribute.tensor, {}, *proto.mutable_tp());
      case TENON_ATTRIBUTE_TENSOR: return write_inline(*attribute.tensor, *proto.mutable_t());
      case TENON_ATTRIBUTE_STRINGS:
        for (const std::string& item : attribute.strings()) proto.add_strings(item);
        return;
      default:
        const ir::Body& body = attribute.body;
        for (size_t i = 0; i < body.captured.size(); ++i) {
          names_[body.graph->captures[i]] = name_of(ir::current(body.captured[i]));
        }
        write_graph(*body.graph, *proto.mutable_g(), false);
    }
  }

  std::string data_file_;
  std::map<std::string, std::string> placed_;
  std::unordered_map<const Value*, std::string> names_;
  std::unordered_set<std::string> taken_;
  std::unordered_set<std::string> node_names_;
  int64_t suffix_ = 0;
  std::map<std::string, DataFile> files_;
  std::deque<std::string> storage_;
  const Graph* main_graph_ = nullptr;                 // if encode() adds its initializers' elements
  std::map<std::string, std::string_view> left_out_;  // those elements
};

size_t constant_bytes(const Graph& graph) {
  std::unordered_set<const Value*> constants(graph.initializers.begin(), graph.initializers.end());
  graph.visit([&](const ir::Node& node) { constants.insert(node.inputs.begin(), node.inputs.end()); });
  size_t bytes = 0;
  for (const Value* value : constants) bytes += value != nullptr && value->is_constant() ? value->type.bytes() : 0;
  return bytes;
}

}  // namespace

void save_model(const ir::Model& model, const std::filesystem::path& file,
                const std::map<std::string, std::string>& external) {
  const std::string extension = lowercase(file.extension().string());
  require(extension != ".onnxtxt", "cannot write '", file.string(),
          "': Tenon only reads ONNX's text syntax; use .onnx or .textproto");
  const bool needs_data_file = model.has_external_data || constant_bytes(*model.graph) > most_inline_bytes;
  Writer writer(needs_data_file ? file.filename().string() + ".data" : "", external);
  const std::string as_text = extension == ".textproto" ? print_protobuf_text(writer.write(model)) : "";
  const auto parts = as_text.empty() ? writer.encode(model) : std::vector<std::string_view>{as_text};
  require(!writer.data_files().contains(file.filename().string()), "'", file.string(),
          "' cannot hold both the model and its external weights");
  for (const auto& [location, data] : writer.data_files()) write_atomically(file.parent_path() / location, data.parts);
  write_atomically(file, parts);
}

std::string to_protobuf_text(const ir::Model& model) { return print_protobuf_text(Writer().write(model)); }

std::map<std::string, std::string> read_metadata(const ir::Model& model) {
  onnx::ModelProto proto;
  proto.ParseFromString(model.other_fields);
  std::map<std::string, std::string> metadata;
  for (const auto& entry : proto.metadata_props()) metadata[entry.key()] = entry.value();
  return metadata;
}

void write_metadata(ir::Model& model, const std::string& key, const std::string& value) {
  onnx::ModelProto proto;
  proto.ParseFromString(model.other_fields);
  auto& entries = *proto.mutable_metadata_props();
  const auto found =
      std::find_if(entries.begin(), entries.end(), [&](const auto& entry) { return entry.key() == key; });
  onnx::StringStringEntryProto& entry = found != entries.end() ? *found : *entries.Add();
  entry.set_key(key);
  entry.set_value(value);
  model.other_fields = proto.SerializeAsString();
}

std::string Model::to_bytes() const {
  Writer writer;
  std::string bytes;
  for (const std::string_view part : writer.encode(*model_)) bytes += part;
  return bytes;
}

void Model::save(const std::filesystem::path& file) const { save_model(*model_, file, {}); }

}  // namespace tenon
