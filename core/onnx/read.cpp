// From an ONNX file to a source graph: names become values, captures become explicit, and functions are inlined.
#include <onnx/defs/parser.h>

#include <set>

#include "core/graph/op.hpp"
#include "core/onnx/binary.hpp"
#include "core/onnx/fields.hpp"
#include "core/onnx/functions.hpp"
#include "core/onnx/importers.hpp"
#include "core/onnx/protobuf_text.hpp"
#include "core/onnx/tensor_proto.hpp"
#include "tenon/model.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

using ir::Graph;
using ir::Value;
using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
using Opsets = std::map<std::string, int>;

constexpr int64_t newest_ir_version = 14;
constexpr size_t longest_prefix = 512;  // each name in an inlined function repeats it

Opsets read_opsets(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports) {
  Opsets opsets;
  for (const auto& import : imports) {
    opsets[domain_name(import.domain())] = static_cast<int>(std::clamp<int64_t>(import.version(), 1, INT_MAX));
  }
  return opsets;
}

/// The names that a graph, or one call of a function, can see.
struct Scope {
  /// Null for an optional input that is left out.
  Value* find(const std::string& name) {
    if (name.empty()) return nullptr;
    if (const auto found = values.find(name); found != values.end()) return ir::current(found->second);
    require(outer != nullptr, "the value '", name, "' is not defined by any input, initializer or node");
    Value* value = outer->find(name);
    return value != nullptr ? graph->capture(value) : nullptr;
  }

  bool sees(const std::string& name) const { return values.contains(name) || (outer != nullptr && outer->sees(name)); }

  Value* define(const std::string& name, Tensor type = {}) {
    Value* value = graph->add_value(prefix + name, std::move(type));
    require(values.emplace(name, value).second, "the value '", name, "' is defined twice");
    return value;
  }

  Graph* graph;
  Scope* outer = nullptr;
  std::string prefix;
  const Opsets* opsets = nullptr;
  const std::map<std::string, ir::Attribute>* arguments = nullptr;  ///< of the function call
  int depth = 0;
  std::unordered_map<std::string, Value*> values;
};

class Reader {
 public:
  Reader(onnx::ModelProto& proto, TensorSource& source) : proto_(proto), source_(source), functions_(proto) {}

  Model read() {
    require(proto_.has_graph(), "it has no graph: it is empty, or not an ONNX model");
    require(
        proto_.ir_version() <= newest_ir_version, "it has IR version ", proto_.ir_version(),
        ", and this Tenon reads up to ", newest_ir_version,
        "; upgrade Tenon, or export the model again with an older onnx package or with ir_version=", newest_ir_version);
    model_->ir_version = proto_.ir_version();
    model_->opsets = read_opsets(proto_.opset_import());
    for (const auto& entry : proto_.metadata_props()) model_->metadata[entry.key()] = entry.value();
    dialect_ = dialect_of(model_->metadata);
    source_.packed_fields = dialect_.packed_fields != 0;
    model_->graph = std::make_shared<Graph>();
    const Opsets opsets = model_->opsets;
    Scope scope{model_->graph.get(), nullptr, "", &opsets};
    read_graph(*proto_.mutable_graph(), scope);
    model_->has_external_data = source_.saw_external_data;
    proto_.clear_graph();
    proto_.clear_functions();
    proto_.clear_opset_import();
    model_->other_fields = proto_.SerializeAsString();
    return Model(model_);
  }

 private:
  void read_graph(onnx::GraphProto& proto, Scope& scope) {
    Graph& graph = *scope.graph;
    graph.name = proto.name();
    for (const auto* infos : {&proto.value_info(), &proto.output(), &proto.input()}) {
      for (const onnx::ValueInfoProto& info : *infos) declare(info, scope);
    }
    const auto add_initializer = [&](const std::string& name, auto& tensor) {
      Tensor data =
          within([&] { return "the initializer '" + name + "'"; }, [&] { return take_tensor(tensor, source_); });
      graph.initializers.push_back(scope.define(name, std::move(data)));
    };
    for (auto& tensor : *proto.mutable_initializer()) add_initializer(tensor.name(), tensor);
    for (auto& tensor : *proto.mutable_sparse_initializer()) add_initializer(tensor.values().name(), tensor);
    for (const onnx::ValueInfoProto& input : proto.input()) {
      const auto found = scope.values.find(input.name());
      if (found == scope.values.end() || !found->second->is_constant()) {
        graph.inputs.push_back(scope.define(input.name(), graph.declarations[scope.prefix + input.name()].type));
      } else if (scope.outer == nullptr) {
        graph.inputs.push_back(found->second);
      }
    }
    read_nodes(*proto.mutable_node(), scope);
    for (const onnx::ValueInfoProto& output : proto.output()) {
      Value* value = within([] { return "an output of the graph"; }, [&] { return scope.find(output.name()); });
      require(value != nullptr, "an output of the graph '", graph.name, "' is absent");
      graph.add_output(scope.prefix + output.name(), value);
    }
    graph.sort();

    proto.clear_node();
    proto.clear_initializer();
    proto.clear_sparse_initializer();
    proto.clear_input();
    proto.clear_output();
    proto.clear_value_info();
    graph.other_fields = proto.SerializeAsString();
    graph.metadata = read_metadata(graph.other_fields, graph_metadata);
  }

  static void declare(const onnx::ValueInfoProto& info, const Scope& scope) {
    ir::Declaration declared =
        within([&] { return "the value '" + info.name() + "'"; }, [&] { return read_type(info.type()); });
    declared.proto = info.SerializeAsString();
    declared.metadata = read_metadata(declared.proto, value_info_metadata);
    ir::Declaration& slot = scope.graph->declarations[scope.prefix + info.name()];
    declared.metadata.merge(slot.metadata);
    slot = std::move(declared);
  }

  /// All outputs are defined first, since nodes may come in any order.
  void read_nodes(NodeProtos& nodes, Scope& scope) {
    check_nesting(scope.depth);
    for (const onnx::NodeProto& node : nodes) {
      for (const std::string& output : node.output()) {
        if (!output.empty()) scope.define(output);
      }
    }
    for (onnx::NodeProto& node : nodes) {
      const std::string label = label_of(node, scope);
      within([&] { return label + " (" + node.op_type() + ")"; }, [&] { read_node(node, label, scope); });
    }
  }

  static std::string label_of(const onnx::NodeProto& node, const Scope& scope) {
    if (!node.name().empty()) return "node '" + scope.prefix + node.name() + "'";
    const auto output =
        std::find_if(node.output().begin(), node.output().end(), [](auto& name) { return !name.empty(); });
    return output == node.output().end() ? "an unnamed node" : "the node that makes '" + scope.prefix + *output + "'";
  }

  void read_node(onnx::NodeProto& proto, const std::string& label, Scope& scope) {
    ir::Node node{
        {}, proto.name().empty() ? "" : scope.prefix + proto.name(), domain_name(proto.domain()), proto.op_type()};
    ir::Origin origin{label, qualified(node.domain, node.op_type)};
    for (const std::string& input : proto.input()) node.inputs.push_back(scope.find(input));
    for (const std::string& output : proto.output())
      node.outputs.push_back(output.empty() ? nullptr : scope.values[output]);
    node.input_count = node.inputs.size();
    std::set<std::string_view> given;
    for (onnx::AttributeProto& attribute : *proto.mutable_attribute()) {
      require(given.insert(attribute.name()).second, "the attribute '", attribute.name(), "' is given twice");
      if (auto read = read_attribute(attribute, scope)) node.attributes.push_back(std::move(*read));
    }
    std::copy_if(node.attributes.begin(), node.attributes.end(), std::back_inserter(origin.annotations),
                 [](const ir::Attribute& attribute) { return attribute.is_annotation(); });
    proto.clear_attribute();

    if (const auto* function = functions_.called_by(proto)) return inline_function(*function, node, scope);
    node.opset = opset_of(node.domain, *scope.opsets);
    model_->opsets.emplace(node.domain, node.opset);
    node.origin = std::make_shared<ir::Origin>(std::move(origin));
    node.random_id = ++node_count_;
    onnx::NodeProto rest = proto;
    rest.clear_input();
    rest.clear_output();
    node.other_fields = rest.SerializeAsString();
    scope.graph->add_node(std::move(node));
  }

  int opset_of(const std::string& domain, const Opsets& imported) const {
    if (const auto found = imported.find(domain); found != imported.end()) return found->second;
    if (!domain.empty()) return 1;
    require(dialect_.default_opset > 0, "the model imports no opset of ONNX's own domain");
    return dialect_.default_opset;
  }

  /// Nothing, if it refers to an attribute that the function's caller left out.
  std::optional<ir::Attribute> read_attribute(onnx::AttributeProto& proto, Scope& scope) {
    if (!proto.ref_attr_name().empty()) {
      require(scope.arguments != nullptr, "the attribute '", proto.name(), "' refers to another outside a function");
      const auto found = scope.arguments->find(proto.ref_attr_name());
      if (found == scope.arguments->end()) return std::nullopt;
      ir::Attribute attribute = found->second;
      attribute.name = proto.name();
      for (Value*& outer : attribute.body.captured) outer = reach(outer, scope);
      return attribute;
    }
    ir::Attribute attribute{proto.name(), proto.type()};
    const auto set_tensor = [&](auto& tensor) {
      attribute.type = TENON_ATTRIBUTE_TENSOR;
      attribute.tensor = std::make_shared<Tensor>(take_tensor(tensor, source_));
    };
    switch (proto.type()) {
      case onnx::AttributeProto::INT: attribute.ints = {proto.i()}; break;
      case onnx::AttributeProto::INTS: attribute.ints.assign(proto.ints().begin(), proto.ints().end()); break;
      case onnx::AttributeProto::FLOAT: attribute.floats = {proto.f()}; break;
      case onnx::AttributeProto::FLOATS: attribute.floats.assign(proto.floats().begin(), proto.floats().end()); break;
      case onnx::AttributeProto::STRING: attribute.chars = proto.s(); break;
      case onnx::AttributeProto::STRINGS:
        for (const std::string& item : proto.strings()) attribute.add_string(item);
        break;
      case onnx::AttributeProto::TENSOR: set_tensor(*proto.mutable_t()); break;
      case onnx::AttributeProto::SPARSE_TENSOR: set_tensor(*proto.mutable_sparse_tensor()); break;
      case onnx::AttributeProto::TYPE_PROTO:
        attribute.tensor = std::make_shared<Tensor>(read_type(proto.tp()).type);
        break;
      case onnx::AttributeProto::GRAPH: {
        const auto graph = std::make_shared<Graph>();
        Scope inner{graph.get(), &scope, scope.prefix, scope.opsets, scope.arguments, scope.depth + 1};
        if (proto.name().ends_with("_branch")) drop_outer_inputs(*proto.mutable_g(), scope);
        read_graph(*proto.mutable_g(), inner);
        attribute.body = {{}, graph, graph->captured};
        break;
      }
      default:
        fail("the attribute '", proto.name(), "' has the type ", onnx::AttributeProto::AttributeType_Name(proto.type()),
             ", which is not supported");
    }
    return attribute;
  }

  /// A branch has no inputs, but some producers list the outer values that it reads as such.
  static void drop_outer_inputs(onnx::GraphProto& branch, const Scope& outer) {
    auto& inputs = *branch.mutable_input();
    const auto is_outer = [&](const onnx::ValueInfoProto& input) { return outer.sees(input.name()); };
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(), is_outer), inputs.end());
  }

  /// A value of an enclosing graph, captured at each level down to this scope's.
  static Value* reach(Value* value, const Scope& scope) {
    return value->graph == scope.graph ? value : scope.graph->capture(reach(value, *scope.outer));
  }

  void inline_function(const onnx::FunctionProto& function, const ir::Node& call, const Scope& caller) {
    require(std::ssize(call.inputs) <= function.input_size() && std::ssize(call.outputs) <= function.output_size(),
            "it has ", call.inputs.size(), " inputs and ", call.outputs.size(), " outputs, but the function has ",
            function.input_size(), " and ", function.output_size());
    Opsets opsets = read_opsets(function.opset_import());
    opsets.insert(caller.opsets->begin(), caller.opsets->end());
    std::map<std::string, ir::Attribute> arguments;
    const std::string prefix =
        (call.name.empty() ? caller.prefix + function.name() : call.name).substr(0, longest_prefix) + "/";
    Scope scope{caller.graph, nullptr, prefix, &opsets, &arguments, caller.depth + 1};

    for (const ir::Attribute& given : call.attributes) arguments.emplace(given.name, given);
    for (onnx::AttributeProto& fallback : defaults_of(function)) {
      if (auto read = read_attribute(fallback, scope)) arguments.emplace(fallback.name(), std::move(*read));
    }
    for (int i = 0; i < function.input_size(); ++i) {
      scope.values[function.input(i)] = i < std::ssize(call.inputs) ? call.inputs[i] : nullptr;
    }
    NodeProtos nodes = function.node();
    read_nodes(nodes, scope);

    for (int i = 0; i < std::ssize(call.outputs); ++i) {
      Value* output = call.outputs[i];
      if (output == nullptr) continue;
      Value* result = scope.find(function.output(i));
      require(result != nullptr && result != output, "the function gives no value for '", output->name, "'");
      if (result->name.starts_with(prefix)) result->name = output->name;
      caller.graph->replace(output, result);
    }
  }

  onnx::ModelProto& proto_;
  TensorSource& source_;
  std::shared_ptr<ir::Model> model_ = std::make_shared<ir::Model>();
  Functions functions_;
  TenonDialect dialect_ = {};
  uint64_t node_count_ = 0;
};

/// Editors on Windows start UTF-8 text with a byte order mark.
std::string without_bom(std::string_view chars) {
  return std::string(chars.substr(chars.starts_with("\xEF\xBB\xBF") ? 3 : 0));
}

/// How deeply brackets nest outside strings and comments. Only newer ONNX libraries have `escapes` in strings.
int bracket_depth(std::string_view chars, bool escapes) {
  int depth = 0;
  int deepest = 0;
  char awaited = 0;  // the end of a string or a comment
  for (size_t i = 0; i < chars.size(); ++i) {
    const char letter = chars[i];
    if (awaited != 0) {
      if (letter == awaited) awaited = 0;
      if (escapes && awaited == '"' && letter == '\\') ++i;
    } else if (letter == '"' || letter == '#') {
      awaited = letter == '#' ? '\n' : '"';
    } else if (letter == '(' || letter == '{') {
      deepest = std::max(deepest, ++depth);
    } else if (letter == ')' || letter == '}') {
      --depth;
    }
  }
  return deepest;
}

onnx::ModelProto parse_onnx_text(std::string_view chars) {
  require(!chars.empty(), "it is empty");
  require(chars.find('\0') == std::string_view::npos,
          "it has a NUL character, where ONNX's parser would stop; save it as UTF-8");
  // ONNX's parser recurses without a limit. Within the innermost graph, a type takes a few more levels.
  constexpr int type_depth = 4;
  check_nesting(std::max(bracket_depth(chars, false), bracket_depth(chars, true)) - type_depth);
  onnx::ModelProto proto;
  onnx::Common::Status status;
  try {
    status = onnx::OnnxParser::Parse(proto, without_bom(chars).c_str());
  } catch (const std::exception& error) {
    fail("it is not valid ONNX text: ", error.what());
  }
  require(status.IsOK(), "it is not valid ONNX text: ", status.ErrorMessage());
  return proto;
}

/// `parse` gives the message.
template <class Parse>
Model read_model(TensorSource& source, Parse parse) {
  const auto read = [&] {
    onnx::ModelProto proto = parse();
    return Reader(proto, source).read();
  };
  return within([&] { return source.model_file ? "'" + source.model_file->string() + "'" : "the model"; }, read);
}

}  // namespace

Model Model::load(const std::filesystem::path& file) {
  const WeightFile mapped(file);
  TensorSource source{.model_file = file, .model_bytes = &mapped};
  const std::string extension = lowercase(file.extension().string());
  return read_model(source, [&] {
    if (extension == ".onnxtxt") return parse_onnx_text(mapped.bytes);
    if (extension == ".textproto") return parse_protobuf_text(without_bom(mapped.bytes));
    return parse_binary(mapped.bytes, source);
  });
}

Model Model::from_bytes(std::string_view bytes) {
  TensorSource source;
  return read_model(source, [&] { return parse_binary(bytes, source); });
}

Model Model::from_text(std::string_view onnx_text) {
  TensorSource source;
  return read_model(source, [&] { return parse_onnx_text(onnx_text); });
}

}  // namespace tenon
