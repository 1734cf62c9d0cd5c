// From a graph, source or lowered, to an ONNX file.
#include <deque>
#include <unordered_set>

#include "core/onnx/tensor_proto.hpp"
#include "core/support/files.hpp"
#include "tenon/model.hpp"

namespace tenon {
namespace {

using ir::Graph;
using ir::Value;

constexpr size_t most_inline_bytes = size_t{1900} << 20;  // protobuf stops at 2 GB
constexpr size_t least_external_bytes = 1024;             // other runtimes need shapes and axes inline
constexpr size_t external_alignment = 4096;

class Writer {
 public:
  /// Initializers go to `data_file`, if it is named.
  explicit Writer(std::string data_file = "") : data_file_(std::move(data_file)) {}

  std::string write(const ir::Model& model) {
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
    require(proto.ByteSizeLong() <= INT_MAX, "the model is over protobuf's limit of 2 GB; save it to a file");
    return proto.SerializeAsString();
  }

  const std::vector<std::string_view>& external_parts() const { return parts_; }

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

  /// The format has no other way to give a value a second name.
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
    if (data_file_.empty() || value.type.bytes() < least_external_bytes) return write_inline(value.type, proto);

    describe_tensor(value.type, proto);
    const std::string_view bytes = raw_bytes(value.type, storage_.emplace_back());
    const auto add_entry = [&](const char* key, const std::string& content) {
      onnx::StringStringEntryProto& entry = *proto.add_external_data();
      entry.set_key(key);
      entry.set_value(content);
    };
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    add_entry("location", data_file_);
    add_entry("offset", text(external_bytes_));
    add_entry("length", text(bytes.size()));
    parts_.push_back(bytes);
    parts_.emplace_back(storage_.emplace_back(-bytes.size() % external_alignment, '\0'));
    external_bytes_ += bytes.size() + parts_.back().size();
  }

  static void write_inline(const Tensor& tensor, onnx::TensorProto& proto) {
    describe_tensor(tensor, proto);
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
  std::unordered_map<const Value*, std::string> names_;
  std::unordered_set<std::string> taken_;
  std::unordered_set<std::string> node_names_;
  int64_t suffix_ = 0;
  std::vector<std::string_view> parts_;
  std::deque<std::string> storage_;
  size_t external_bytes_ = 0;
};

size_t constant_bytes(const Graph& graph) {
  std::unordered_set<const Value*> constants(graph.initializers.begin(), graph.initializers.end());
  graph.visit([&](const ir::Node& node) { constants.insert(node.inputs.begin(), node.inputs.end()); });
  size_t bytes = 0;
  for (const Value* value : constants) bytes += value != nullptr && value->is_constant() ? value->type.bytes() : 0;
  return bytes;
}

}  // namespace

std::string Model::to_bytes() const { return Writer().write(*model_); }

void Model::save(const std::filesystem::path& file) const {
  const bool external = model_->has_external_data || constant_bytes(*model_->graph) > most_inline_bytes;
  const std::filesystem::path data_file = file.string() + ".data";
  Writer writer(external ? data_file.filename().string() : "");
  const std::string bytes = writer.write(*model_);
  if (!writer.external_parts().empty()) write_atomically(data_file, writer.external_parts());
  write_atomically(file, bytes);
}

}  // namespace tenon
