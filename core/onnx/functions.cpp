#include "core/onnx/functions.hpp"

#include <optional>

#include "core/graph/op.hpp"
#include "core/onnx/fields.hpp"

namespace tenon {
namespace {

constexpr int64_t max_inlined_nodes = 1'000'000;
constexpr int64_t max_inlined_bytes = int64_t{2} << 30;  // as much as a file can hold

/// An upper bound on what a part of a model becomes when its calls are inlined. Doubles do not overflow.
struct Extent {
  void add(const Extent& more, double times = 1) {
    nodes += more.nodes * times;
    bytes += more.bytes * times;
    references += more.references * times;
  }
  void cover(const Extent& other) {
    *this = {std::max(nodes, other.nodes), std::max(bytes, other.bytes), std::max(references, other.references)};
  }

  double nodes = 0;
  double bytes = 0;
  double references = 0;  ///< to attributes of the enclosing function, each of which becomes a copy
};

class Surveyor {
 public:
  explicit Surveyor(const Functions& functions) : functions_(functions) {}

  Extent measure(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes, int depth) {
    check_nesting(depth);
    Extent all;
    for (const onnx::NodeProto& node : nodes) {
      const onnx::FunctionProto* function = functions_.called_by(node);
      Extent largest;
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        Extent own = measure(attribute, depth);
        all.add(own);
        if (function == nullptr) continue;
        own.bytes += static_cast<double>(attribute.ByteSizeLong());
        largest.cover(own);
      }
      if (function != nullptr) {
        const Callee& callee = measure(*function, depth + 1);
        largest.cover(callee.largest_default);
        all.add({callee.body.nodes, callee.body.bytes});
        all.add(largest, callee.body.references);
      }
      // The main graph's own nodes are no expansion.
      if (depth > 0) ++all.nodes;
      require(all.nodes <= max_inlined_nodes && all.references <= max_inlined_bytes,
              "the model's functions expand to over ", max_inlined_nodes, " nodes");
      require(all.bytes <= max_inlined_bytes, "the model's functions expand to over ", max_inlined_bytes >> 30, " GiB");
    }
    return all;
  }

 private:
  struct Callee {
    Extent body;
    Extent largest_default;
  };

  Extent measure(const onnx::AttributeProto& attribute, int depth) {
    if (!attribute.ref_attr_name().empty()) return {.references = 1};
    return attribute.has_g() ? measure(attribute.g().node(), depth + 1) : Extent();
  }

  const Callee& measure(const onnx::FunctionProto& function, int depth) {
    const auto [slot, is_new] = callees_.try_emplace(&function);
    if (is_new) {
      Callee callee{measure(function.node(), depth)};
      callee.body.bytes += static_cast<double>(function.ByteSizeLong());
      for (const onnx::AttributeProto& fallback : defaults_of(function)) {
        const Extent own = measure(fallback, depth);
        callee.body.add(own);
        callee.largest_default.cover({own.nodes, own.bytes + static_cast<double>(fallback.ByteSizeLong())});
      }
      slot->second = callee;
    }
    if (!slot->second) fail("the function '", function.name(), "' is recursive: it calls itself");
    return *slot->second;
  }

  const Functions& functions_;
  std::map<const onnx::FunctionProto*, std::optional<Callee>> callees_;  // empty while one is being measured
};

}  // namespace

void check_nesting(int depth) {
  require(depth <= max_nesting, "graphs and function calls are nested more than ", max_nesting, " levels deep");
}

Functions::Functions(const onnx::ModelProto& model) {
  for (const onnx::FunctionProto& function : model.functions()) {
    const std::string overload = join(field_by_number(function, function_overload));
    by_name_[qualified(domain_name(function.domain()), function.name())][overload] = &function;
  }
  if (!by_name_.empty()) Surveyor(*this).measure(model.graph().node(), 0);
}

const onnx::FunctionProto* Functions::called_by(const onnx::NodeProto& node) const {
  const auto overloads = by_name_.find(qualified(domain_name(node.domain()), node.op_type()));
  if (overloads == by_name_.end()) return nullptr;
  const auto found = overloads->second.find(join(field_by_number(node, node_overload)));
  return found != overloads->second.end() ? found->second : nullptr;
}

std::vector<onnx::AttributeProto> defaults_of(const onnx::FunctionProto& function) {
  std::vector<onnx::AttributeProto> defaults;
  for (const std::string& bytes : field_by_number(function, function_attribute_defaults)) {
    require(defaults.emplace_back().ParseFromString(bytes), "a default of the function '", function.name(),
            "' is damaged");
  }
  return defaults;
}

}  // namespace tenon
